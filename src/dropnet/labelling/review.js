// The labeller's part of the review page. A card asks whether a crop has an attribute.
// Its row is the hash of the crop's file, and accepting it means yes.

// As `as_text` in tables.py, so that no cell is a spreadsheet's formula.
const csvCell = (text) => `"${text.replace(/^(?='*[=+\-@\s])/, "'").replaceAll('"', '""')}"`;

const task = {
  name: "label",
  states: { accepted: "yes", rejected: "no", open: "open" },
  keys: { y: () => decideAndGoOn("accepted"), n: () => decideAndGoOn("rejected"), x: () => decideAndGoOn("rejected", task.other) },

  // "Not a person" answers for the last attribute, is_crop, which no card asks about.
  other: ({ row, name }) => decisions.own({ row, name, column: review.attributes.length - 1, proposed: 1 }),

  keyOf: (card) => JSON.stringify([card.row, review.attributes[card.column]]),

  cardOf(key) {
    const [row, attribute] = JSON.parse(key);
    const column = review.attributes.indexOf(attribute);
    return column >= 0 && /^[0-9a-f]{64}$/.test(row) && { row, column, proposed: 1 };
  },

  given: ({ answer }) => answer && { state: { true: "accepted", false: "rejected", null: "open" }[answer[0]], time: answer[1] },

  offers: (card) => "label" in card,

  describe(card) {
    const label = ["labelled no", "labelled yes"][card.label] ?? "left unknown";
    return { kind: card.kind, change: "label" in card ? label : "answered before", note: "" };
  },

  // Each answer has its time, so that the command can tell it from a newer one.
  save(decisions) {
    const rows = decisions.entries().map(([card, { state, time }]) => {
      const answer = state === "open" ? "withdrawn" : task.states[state];
      return [nameOf(card), review.attributes[card.column], answer, new Date(time).toISOString(), card.row];
    });
    const [name, lines] = ["corrections.csv", [review.columns, ...rows].map((cells) => cells.map(csvCell).join(","))];
    return { name, lines, next: `Answers in the file: ${count(rows.length)}. Next: repeat the command with --corrections ${name}` };
  },
};

review.summary.forEach(({ counts, positives }, column) => {
  const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
  const [yes, no, unknown] = counts.map(count);
  const [title, pictures] = [make("div"), make("div")];
  title.append(
    make("b", { textContent: review.attributes[column] }),
    make("p", { className: "quiet", textContent: `${yes} yes · ${no} no · ${unknown} unknown` }),
  );
  pictures.append(...positives.map((row) => make("img", { src: review.crops[row].thumbnail, title: nameOf({ row }), alt: "" })));
  byId("summary").append(title, pictures);
});
