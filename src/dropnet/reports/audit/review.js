// The audit's part of the review page. A card proposes to flip one given label.

// The table's last lines are the crops, and their last cells the labels.
const lineOf = (row) => review.table.lines.length - review.table.crops + row;
// This also cuts a quoted name that holds a comma. Joining the cells restores it.
const cellsOf = (line) => line.split(",");
const givenLabels = (row) => cellsOf(review.table.lines[lineOf(row)]).slice(-review.attributes.length);

const task = {
  name: "audit",
  states: { accepted: "accepted", rejected: "rejected", open: "open" },
  keys: {
    a: (event) => (event.shiftKey ? acceptShown() : decideAndGoOn("accepted")),
    r: () => decideAndGoOn("rejected"),
    n: () => turnPage(1),
    p: () => turnPage(-1),
  },

  keyOf: (card) => `${card.row},${card.column}`,

  cardOf(key) {
    const [row, column] = key.split(",").map(Number);
    return { row, column, proposed: 1 - givenLabels(row)[column], name: task.pathOf({ row }).split(/[\\/]/).at(-1) };
  },

  pathOf({ row }) {
    const [, quoted, plain] = review.table.lines[lineOf(row)].match(/^"((?:[^"]|"")*)"|^([^,]*)/);
    return plain ?? quoted.replaceAll('""', '"');
  },

  offers: (card) => card.likely || ("likely" in card && byId("unlikely").checked),

  describe(card) {
    const given = givenLabels(card.row);
    const cleared = card.proposed ? review.rivals[card.column].filter((rival) => given[rival] === "1") : [];
    const notes = [card.likely === false && "probably right as it is", cleared.length && `instead of ${names(cleared)}`];
    return { kind: card.proposed, change: card.proposed ? "no → yes" : "yes → no", note: notes.filter(Boolean).join("; ") };
  },

  save(decisions) {
    const changes = decisions.all("accepted");
    const lines = [...review.table.lines];
    for (const { row, column, proposed } of changes) {
      const cells = cellsOf(lines[lineOf(row)]);
      const firstLabel = cells.length - review.attributes.length;
      cells[firstLabel + column] = proposed;
      if (proposed) for (const rival of review.rivals[column]) cells[firstLabel + rival] = 0;
      lines[lineOf(row)] = cells.join(",");
    }
    const name = "corrected-labels.csv";
    return { name, lines, next: `Changes in the table: ${count(changes.length)}. Next: dropnet train --data ${name} --out NEW_RUN` };
  },
};
