// Filters the matches and shows a page of them. viewer.js opens one.
const byId = (id) => document.getElementById(id);
const found = JSON.parse(byId("found").textContent);
const { attributes, asked, unreliable, cards } = found;
const PAGE_LENGTH = 200;
const chips = document.querySelectorAll(".chip button");
const filters = new Map(); // By attribute index: whether a match must have the tag, or lack it.
let shown;

const columnOf = (chip) => attributes.indexOf(chip.value);
const isWanted = (chip) => chip.dataset.wanted === "true";
// A record has no score for what is unknown or another model's, so it neither has nor lacks that tag.
const meets = (card, column, wanted) => card.scores[column] !== null && card.tags.includes(column) === wanted;

// As on the command line, so that a filter gives the order of the longer query.
function scoreOf({ score, scores }) {
  if (found.bySimilarity) return score;
  for (const [column, wanted] of filters) {
    if (column >= asked.length) score *= (wanted ? scores[column] : 1000 - scores[column]) / 1000;
  }
  return score;
}

function applyFilters(page = 0) {
  const text = byId("source").value.trim().toLowerCase();
  const conditions = [...filters];
  shown = cards.filter(
    (card) => conditions.every(([column, wanted]) => meets(card, column, wanted)) && card.path.toLowerCase().includes(text),
  );
  for (const card of shown) card.shownScore = scoreOf(card);
  shown.sort((a, b) => b.shownScore - a.shownScore);

  const counts = attributes.map(() => 0);
  for (const card of shown) for (const column of card.tags) counts[column]++;
  const known = attributes.map((_, column) => shown.reduce((sum, card) => sum + (card.scores[column] !== null), 0));
  for (const chip of chips) {
    const [column, wanted] = [columnOf(chip), isWanted(chip)];
    const count = wanted ? counts[column] : known[column] - counts[column];
    chip.ariaPressed = filters.get(column) === wanted;
    chip.disabled = !count && !filters.has(column);
    chip.querySelector("small")?.replaceChildren(count);
  }
  byId("shown").textContent = `${shown.length.toLocaleString("en")} of ${cards.length.toLocaleString("en")}`;
  byId("active").textContent = conditions.map(([column, wanted]) => (wanted ? "" : "not ") + attributes[column]).join(", ");
  byId("reset").hidden = !filters.size && !text;

  const pages = Array.from({ length: Math.ceil(shown.length / PAGE_LENGTH) }, (_, page) => {
    const range = [page * PAGE_LENGTH + 1, Math.min((page + 1) * PAGE_LENGTH, shown.length)];
    return new Option(range.map((number) => number.toLocaleString("en")).join(" to "));
  });
  byId("page").replaceChildren(...pages);
  byId("pages").hidden = pages.length < 2;
  showPage(Math.max(Math.min(page, pages.length - 1), 0));
}

function showPage(page) {
  byId("page").selectedIndex = page;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page >= byId("page").length - 1;
  const some = shown.slice(page * PAGE_LENGTH, (page + 1) * PAGE_LENGTH);
  document.querySelector("main").replaceChildren(...some.map(cardElement));
  scrollTo(0, Math.min(scrollY, document.querySelector("main").parentElement.offsetTop));
  remember();
}

// The address holds the filters, the page and the open match, so that they outlast a reload.
function addressOfCards() {
  const state = new URLSearchParams([...filters].map(([column, wanted]) => [wanted ? "with" : "without", attributes[column]]));
  if (byId("source").value) state.set("path", byId("source").value);
  if (byId("page").selectedIndex > 0) state.set("page", byId("page").selectedIndex + 1);
  return state;
}

function remember() {
  const state = addressOfCards();
  if (viewer.open) state.set("match", cards.indexOf(shown[viewed]));
  history.replaceState(history.state, "", `#${state}`);
}

function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  const match = cards[state.get("match")];
  state.delete("match");
  if (!match) viewer.close();
  if (!shown || `${state}` !== `${addressOfCards()}`) {
    filters.clear();
    for (const [key, name] of state) {
      if (key.startsWith("with") && attributes.includes(name)) filters.set(attributes.indexOf(name), key === "with");
    }
    byId("source").value = state.get("path") ?? "";
    applyFilters((parseInt(state.get("page")) || 1) - 1);
  }
  if (match) openViewer(shown.indexOf(match));
}

function cardElement(card) {
  const element = byId("card").content.cloneNode(true);
  const [folder, name] = element.querySelector(".source").children;
  const cut = card.path.search(/[^/\\]*$/);
  [folder.textContent, name.textContent, folder.title] = [card.path.slice(0, cut), card.path.slice(cut), card.path];
  element.querySelector(".score").textContent = found.isRanked || filters.size ? card.shownScore.toFixed(2) : "";
  element.querySelector(".place").textContent = card.place;
  element.querySelector("ul").append(...tagElements(card));

  const picture = element.querySelector(".picture");
  // A video's own link would open it at its start.
  if (card.link) picture.href = card.time === null ? linkTo(card) : `#match=${cards.indexOf(card)}`;
  picture.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState({ opensMatch: true }, ""); // So that Back returns to the cards.
    openViewer(shown.indexOf(card));
  });
  thumbnailOf(card).then(
    (image) => picture.append(image),
    () => picture.append(card.error ?? "The image cannot be found."),
  );
  return element;
}

function tagElements(card) {
  return card.tags.map((column) => {
    const [item, name] = [document.createElement("li"), attributes[column]];
    item.appendChild(document.createElement("span")).textContent = name;
    item.title = (card.scores[column] / 1000).toFixed(2) + (unreliable.includes(name) ? ", unreliable" : "");
    item.classList.add("tag");
    item.classList.toggle("asked", column < asked.length || filters.has(column));
    item.classList.toggle("unreliable", unreliable.includes(name));
    return item;
  });
}

// The page holds the first matches' thumbnails. Later ones are cut from their files.
async function thumbnailOf(card) {
  if (card.thumbnail) return Object.assign(new Image(), { src: card.thumbnail, alt: card.path });
  if (card.error) throw new Error(card.error);
  const image = await loadOriginal(card, loadImage);
  const [x1, y1, x2, y2] = card.box ?? [0, 0, image.naturalWidth, image.naturalHeight];
  const scale = Math.min(1, 192 / Math.max(x2 - x1, y2 - y1));
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [x2 - x1, y2 - y1].map((side) => Math.ceil(side * scale));
  canvas.getContext("2d").drawImage(image, x1, y1, x2 - x1, y2 - y1, 0, 0, canvas.width, canvas.height);
  return canvas;
}

for (const chip of chips) {
  chip.addEventListener("click", () => {
    if (chip.ariaPressed === "true") filters.delete(columnOf(chip));
    else filters.set(columnOf(chip), isWanted(chip));
    applyFilters();
  });
}
byId("attribute").addEventListener("input", ({ target }) => {
  const text = target.value.trim().toLowerCase().replaceAll(" ", "_");
  for (const chip of byId("others").children) chip.hidden = !chip.firstElementChild.value.toLowerCase().includes(text);
});
byId("source").addEventListener("input", () => applyFilters());
byId("reset").addEventListener("click", () => {
  filters.clear();
  byId("source").value = "";
  applyFilters();
});
byId("page").addEventListener("change", ({ target }) => showPage(target.selectedIndex));
byId("previous").addEventListener("click", () => showPage(byId("page").selectedIndex - 1));
byId("next").addEventListener("click", () => showPage(byId("page").selectedIndex + 1));
byId("filters").open = matchMedia("(min-width: 50rem)").matches;
addEventListener("popstate", restore);
