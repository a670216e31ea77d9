// The rule of DecisionRule in thresholds.py, so that moving a threshold needs no upload.
// `choices` is {thresholdSet, overrides, allTags}, where `overrides` is a Map.

export const thresholdsOf = (model, { thresholdSet, overrides }) =>
  new Map([...Object.entries(model.thresholds[thresholdSet]), ...overrides]);

// The attributes that may be tags.
export const shownAttributes = (model, { allTags }) =>
  allTags ? model.attributes.filter((name) => name !== model.crop_attribute) : model.tag_attributes;

// Whether the model takes the picture for one person or face.
export function isCrop(model, choices, record) {
  if (!record?.scores || record.withheld) return false;
  const name = model.crop_attribute;
  return !name || record.scores[name] >= thresholdsOf(model, choices).get(name);
}

export function decideTags(model, choices, record) {
  if (!isCrop(model, choices, record)) return [];
  const { scores } = record;
  const thresholds = thresholdsOf(model, choices);
  const known = model.attributes.filter((name) => !record.unknown?.includes(name));
  const tags = new Set(known.filter((name) => scores[name] >= thresholds.get(name)));
  for (const group of choices.thresholdSet === "balanced" ? [] : Object.values(model.groups)) {
    const reached = group.filter((name) => tags.has(name));
    const best = reached.reduce((a, b) => (scores[b] > scores[a] ? b : a), reached[0]);
    for (const name of reached) if (name !== best) tags.delete(name);
  }
  return shownAttributes(model, choices).filter((name) => tags.has(name));
}

// A score and its threshold as text, with as many decimals as it takes to tell them apart.
export function figures(score, threshold) {
  let decimals = 2;
  const alike = () => score.toFixed(decimals) === threshold.toFixed(decimals);
  while (score !== threshold && alike() && decimals < 17) decimals += 1;
  return [score.toFixed(decimals), `${score >= threshold ? "≥" : "<"} ${threshold.toFixed(decimals)}`];
}
