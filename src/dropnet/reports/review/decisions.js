// The user's decisions, kept in the browser's storage. A card is "open", "accepted" or "rejected".
// Each decision has its own key, so that two tabs never overwrite each other's.
// It also has its time, since the page may come with decisions of its own, and the newer one wins.
class Decisions {
  #task;
  #prefix;
  #byKey = new Map();
  #byRow = new Map();
  #made = new Map(); // {state, time} by card
  #steps = [];
  cards = [];
  remembered = true;

  constructor(task) {
    this.#task = task;
    this.#prefix = `dropnet ${task.name} ${review.fingerprint} `;
    for (const card of review.cards) this.#add(card);
    this.load();
  }

  #add(card) {
    this.cards.push(card);
    this.#byKey.set(this.#task.keyOf(card), card);
    this.#byRow.set(card.row, [...(this.#byRow.get(card.row) ?? []), card]);
  }

  // The page's card with this one's key. If it has none, this one is added.
  own(card) {
    if (!this.#byKey.has(this.#task.keyOf(card))) this.#add(card);
    return this.#byKey.get(this.#task.keyOf(card));
  }

  // A browser may forbid storage, or have no room. The decisions then last as long as the tab.
  #withStorage(use) {
    try {
      use(localStorage);
    } catch {
      this.remembered = false;
    }
  }

  #stored() {
    const stored = new Map();
    this.#withStorage((storage) => {
      for (const [key, text] of Object.entries(storage).sort()) {
        const [state, time = 0, ...words] = text.split(" ");
        if (key.startsWith(this.#prefix)) stored.set(key.slice(this.#prefix.length), { state, time: Number(time), name: words.join(" ") });
      }
    });
    return stored;
  }

  load() {
    if (!this.remembered) return;
    const stored = this.#stored();
    // An earlier page may have had cards that this one lacks. Their decisions must stay.
    for (const [key, { name }] of stored) {
      const card = !this.#byKey.has(key) && this.#task.cardOf(key);
      if (card) this.#add({ name, ...card });
    }
    const known = [...this.#byKey].flatMap(([key, card]) => [[card, stored.get(key)], [card, this.#task.given?.(card)]]);
    const newestFirst = known.filter(([, made]) => made).sort(([, a], [, b]) => b.time - a.time);
    this.#made.clear();
    for (const [card, made] of newestFirst) {
      if (!this.#made.has(card) && !this.#contradicted(card, made.state).length) this.#made.set(card, made);
    }
  }

  of(card) {
    return this.#made.get(card)?.state ?? "open";
  }

  // Every card that has been decided or opened again, with its state and time.
  entries() {
    return [...this.#made];
  }

  all(state) {
    return this.cards.filter((card) => this.of(card) === state);
  }

  #store(card, state) {
    // It is newer than the crop's other decisions, even if this machine's clock is behind.
    const time = Math.max(Date.now(), ...this.#byRow.get(card.row).map((other) => (this.#made.get(other)?.time ?? 0) + 1));
    this.#made.set(card, { state, time });
    this.#withStorage((storage) => storage.setItem(this.#prefix + this.#task.keyOf(card), `${state} ${time} ${nameOf(card)}`));
  }

  #set(card, state) {
    this.#steps.at(-1).push([card, this.of(card)]);
    this.#store(card, state);
  }

  #endsPositive(card, state = this.of(card)) {
    return state === (card.proposed ? "accepted" : "rejected");
  }

  // The decisions that this one would contradict: other positives in the crop's exclusive group.
  #contradicted(card, state) {
    if (!this.#endsPositive(card, state)) return [];
    const rivals = this.#byRow.get(card.row).filter((other) => review.rivals[card.column].includes(other.column));
    // Two rejections change nothing, even where the given labels have two positives.
    return rivals.filter((other) => this.#endsPositive(other) && (card.proposed || other.proposed));
  }

  // The newer decision wins. Returns the cards whose decisions it has reversed.
  decide(card, state) {
    const reversed = this.#contradicted(card, state);
    this.#steps.push([]);
    for (const other of reversed) this.#set(other, other.proposed ? "rejected" : "accepted");
    this.#set(card, state);
    return reversed;
  }

  // Earlier decisions win. Returns the cards that had to be rejected for that.
  acceptOpen(cards) {
    const open = cards.filter((card) => this.of(card) === "open");
    if (open.length) this.#steps.push([]);
    for (const card of open) {
      this.#set(card, this.#contradicted(card, "accepted").length ? "rejected" : "accepted");
    }
    return open.filter((card) => this.of(card) === "rejected");
  }

  get canUndo() {
    return this.#steps.length > 0;
  }

  // Returns the card that was decided last.
  undo() {
    const step = this.#steps.pop();
    for (const [card, state] of step) this.#store(card, state);
    return step.at(-1)[0];
  }
}
