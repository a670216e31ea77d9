const { asked, matches } = JSON.parse(document.getElementById("found").textContent);
const grid = document.querySelector("main");
const buttons = document.querySelectorAll("#filters button");
const source = document.getElementById("source");
const filters = new Map(); // Whether a match must have the tag, or lack it.
matches.forEach((match, index) => (match.card = grid.children[index]));

// As on the command line, so a filter gives the order of the longer query.
function scoreOf({ score, scores }) {
  for (const [name, wanted] of filters) score *= wanted ? scores[name] : 1 - scores[name];
  return score;
}

function show() {
  const text = source.value.trim().toLowerCase();
  const shown = matches
    .filter((match) => match.source.toLowerCase().includes(text))
    .filter((match) => [...filters].every(([name, wanted]) => match.tags.includes(name) === wanted))
    .sort((a, b) => scoreOf(b) - scoreOf(a));
  grid.replaceChildren();
  for (const match of shown) {
    match.card.querySelector(".score").textContent = asked.length || filters.size ? scoreOf(match).toFixed(2) : "";
    for (const tag of match.card.querySelectorAll("li")) {
      tag.classList.toggle("asked", asked.includes(tag.textContent) || filters.has(tag.textContent));
    }
    grid.append(match.card);
  }
  for (const button of buttons) {
    const wanted = filters.get(button.value);
    const count = shown.filter((match) => match.tags.includes(button.value)).length;
    button.dataset.state = wanted === undefined ? "" : wanted ? "with" : "without";
    button.disabled = wanted === undefined && !count;
    button.ariaLabel = `${button.dataset.state} ${button.value}`;
    button.lastElementChild.textContent = count;
  }
  document.getElementById("shown").textContent = `${shown.length} of ${matches.length}`;
}

for (const button of buttons) {
  button.addEventListener("click", () => {
    if (filters.get(button.value) === false) filters.delete(button.value);
    else filters.set(button.value, !filters.has(button.value));
    show();
  });
}
source.addEventListener("input", show);
document.getElementById("reset").addEventListener("click", () => {
  filters.clear();
  source.value = "";
  show();
});
show();
