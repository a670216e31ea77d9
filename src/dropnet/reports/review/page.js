// The review page: a grid of cards, each of which proposes one label for one crop.
// `task` holds what differs between `dropnet audit` and `dropnet label`:
//   keyOf(card), cardOf(key)  a card's key in the browser's storage, and the card for a stored key
//   given(card)               optionally, a decision that the page was written with
//   offers(card)              whether an undecided card is part of the review
//   describe(card)            its texts, and the `kind` by which it is filtered
//   pathOf(card)              optionally, its file's path
//   other(card)               optionally, the card that a button of the class "other" decides
//   save(decisions)           the file to download, and what to do next
//   keys, states              the keyboard shortcuts, and the words for the three states
const PAGE_SIZE = 48;
const LEAST_IN_VIEW = 0.7; // of a card's height, for a key to decide it
const decisions = new Decisions(task);
const grid = document.querySelector("main");

// The filters apply when they change, so that no card vanishes as it is decided.
let listed = [];
let current = 0;
let pageStart = 0;
let unsaved = false;
const shown = () => listed.slice(pageStart, pageStart + PAGE_SIZE);
const isOpen = (card) => decisions.of(card) === "open";
const cardFor = (button, card) => (button.matches(".other") ? task.other(card) : card);
const offered = () => decisions.cards.filter((card) => task.offers(card) || !isOpen(card));

function element(card) {
  const made = document.querySelector("template").content.firstElementChild.cloneNode(true);
  const part = (selector) => made.querySelector(selector);
  const thumbnail = review.crops[card.row]?.thumbnail;
  const { change, note } = task.describe(card);
  if (thumbnail) part("img").src = thumbnail;
  else if (!(card.row in review.crops)) part("img").alt = "Decided on an earlier page";
  part("h2").textContent = review.attributes[card.column];
  part(".change").textContent = change;
  if ("probability" in card) part(".probability").textContent = `${Math.min(Math.round(100 * card.probability), 99)}%`;
  part(".note").textContent = note;
  part(".file").textContent = nameOf(card);
  made.title = task.pathOf?.(card) ?? nameOf(card);
  return made;
}

function drawPage() {
  pageStart = current - (current % PAGE_SIZE);
  grid.replaceChildren(...shown().map(element));
  const end = pageStart + shown().length;
  byId("range").textContent = end ? `${count(pageStart + 1)}–${count(end)} of ${count(listed.length)}` : "None";
  byId("previous").disabled = pageStart === 0;
  byId("next").disabled = end === listed.length;
  scrollTo(0, 0);
  drawStates();
}

function drawStates() {
  shown().forEach((card, index) => {
    const article = grid.children[index];
    article.dataset.state = decisions.of(card);
    article.classList.toggle("current", pageStart + index === current);
    for (const button of article.querySelectorAll("button")) button.ariaPressed = button.value === decisions.of(cardFor(button, card));
  });
  const byState = Object.groupBy(offered(), (card) => decisions.of(card));
  const counts = Object.entries(task.states).map(([state, word]) => `${count(byState[state]?.length ?? 0)} ${word}`);
  byId("progress").textContent = counts.join(" · ");
  byId("undo").disabled = !decisions.canUndo;
  byId("accept-all")?.toggleAttribute("disabled", !acceptable().length);
  if (!decisions.remembered) say("This browser does not keep your decisions. Save the table before you leave.");
}

function say(text) {
  byId("notice").textContent = text;
}

function moveTo(index) {
  if (!listed.length) return;
  current = Math.min(Math.max(index, 0), listed.length - 1);
  if (shown().includes(listed[current])) drawStates();
  else drawPage();
  const article = grid.children[current - pageStart];
  article.focus({ preventScroll: true });
  article.scrollIntoView({ block: "nearest" });
}

function filter() {
  const allows = (id, value) => ["", String(value)].includes(byId(id).value);
  const cards = offered();
  listed = cards.filter(
    (card) =>
      allows("attribute", card.column) && allows("kind", task.describe(card).kind) && allows("state", decisions.of(card)),
  );
  const byColumn = Object.groupBy(cards, (card) => card.column);
  for (const option of byId("attribute").options) {
    if (option.value) option.text = `${review.attributes[option.value]} (${count(byColumn[option.value]?.length ?? 0)})`;
  }
  current = Math.max(listed.findIndex(isOpen), 0);
  drawPage();
}

function changed(overruled = []) {
  const columns = [...new Set(overruled.map((card) => card.column))];
  say(columns.length ? `A crop has at most one positive in a group, so this became negative: ${names(columns)}.` : "");
  unsaved = true;
  drawStates();
}

// The part of the window between the two bars.
function view() {
  const [header, footer] = ["header", "footer"].map((name) => document.querySelector(name));
  const isSticky = getComputedStyle(header).position === "sticky";
  return { top: isSticky ? header.offsetHeight : 0, bottom: innerHeight - footer.offsetHeight };
}

function isInView(article) {
  const [area, { top, bottom }] = [article.getBoundingClientRect(), view()];
  return Math.min(area.bottom, bottom) - Math.max(area.top, top) >= LEAST_IN_VIEW * Math.min(area.height, bottom - top);
}

function selectInView() {
  const index = [...grid.children].findIndex(isInView);
  moveTo(index < 0 ? current : pageStart + index);
}

// The browser's own scroll is smooth, and the next key could come before its end.
function scrollScreen(step) {
  if (!listed.length) return;
  const { top, bottom } = view();
  const rows = Math.max(Math.floor((bottom - top) / grid.firstElementChild.offsetHeight), 1);
  if (!isInView(grid.children[current - pageStart])) selectInView();
  moveTo(current + step * rows * cardsInARow());
  grid.children[current - pageStart].scrollIntoView({ block: "start" });
}

function decideAndGoOn(state, about = (card) => card) {
  if (!listed.length) return;
  if (!isInView(grid.children[current - pageStart])) {
    selectInView();
    return say("The selected card was out of view, so nothing was decided. Press the key again for this one.");
  }
  changed(decisions.decide(about(listed[current]), state));
  moveTo(current + 1);
}

// Only likely errors are accepted in bulk. Any other card needs a decision of its own.
const acceptable = () => shown().filter((card) => card.likely && isOpen(card));

function acceptShown() {
  const cards = acceptable();
  if (!cards.length) return;
  const rejected = decisions.acceptOpen(cards);
  changed(rejected);
  say(`Accepted on this whole page: ${cards.length - rejected.length}. ${byId("notice").textContent}`);
}

function undo() {
  if (!decisions.canUndo) return;
  const index = listed.indexOf(decisions.undo());
  changed();
  if (index >= 0) moveTo(index);
}

function turnPage(step) {
  const start = pageStart + step * PAGE_SIZE;
  if (start in listed) moveTo(start);
}

function save() {
  const { name, lines, next } = task.save(decisions);
  const link = document.createElement("a");
  // Excel needs the byte order mark.
  link.href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  link.download = name;
  link.click();
  unsaved = false;
  say(next);
}

const cardsInARow = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
const KEYS = {
  z: undo,
  arrowleft: () => moveTo(current - 1),
  arrowright: () => moveTo(current + 1),
  arrowup: () => moveTo(current - cardsInARow()),
  arrowdown: () => moveTo(current + cardsInARow()),
  pageup: () => scrollScreen(-1),
  pagedown: () => scrollScreen(1),
  ...task.keys,
};

addEventListener("keydown", (event) => {
  // In a filter, every key belongs to the filter, and Escape returns to the cards.
  if (event.target.closest("select")) {
    if (event.key === "Escape") moveTo(current);
    return;
  }
  const act = KEYS[event.key.toLowerCase()];
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // A key that is held down would decide cards that nobody has seen.
  if (!event.repeat || /^(Arrow|Page)/.test(event.key)) act(event);
});
grid.addEventListener("focusin", (event) => {
  current = pageStart + [...grid.children].indexOf(event.target.closest("article"));
  drawStates();
});
grid.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  const card = cardFor(target, shown()[[...grid.children].indexOf(target.parentElement)]);
  changed(decisions.decide(card, decisions.of(card) === target.value ? "open" : target.value));
});
addEventListener("storage", () => {
  decisions.load();
  drawStates();
});
addEventListener("beforeunload", (event) => {
  if (unsaved && !decisions.remembered) event.preventDefault();
});
for (const control of document.querySelectorAll("header :is(select, input)")) control.onchange = filter;
byId("previous").onclick = () => turnPage(-1);
byId("next").onclick = () => turnPage(1);
byId("accept-all")?.addEventListener("click", acceptShown);
byId("undo").onclick = undo;
byId("save").onclick = save;

const usedColumns = new Set(decisions.cards.map((card) => card.column));
review.attributes.forEach((name, column) => usedColumns.has(column) && byId("attribute").add(new Option(name, column)));
filter();
