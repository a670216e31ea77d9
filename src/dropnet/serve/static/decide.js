// The rule of DecisionRule.decide in thresholds.py, so that moving a threshold needs no upload.
// `thresholds` is a Map from attribute to value.
export function decideTags(model, thresholdSet, thresholds, scores) {
  const tags = new Set(model.attributes.filter((name) => scores[name] >= thresholds.get(name)));
  for (const group of thresholdSet === "balanced" ? [] : Object.values(model.groups)) {
    const reached = group.filter((name) => tags.has(name));
    const best = reached.reduce((a, b) => (scores[b] > scores[a] ? b : a), reached[0]);
    for (const name of reached) if (name !== best) tags.delete(name);
  }
  return [...tags];
}
