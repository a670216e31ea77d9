// The table of scores, each with a marker that moves its threshold.
import { figures, shownAttributes, thresholdsOf } from "./decide.js";
import { element, fromTemplate, withText } from "./elements.js";

const SIDEWAYS_PIXELS = 10; // A finger that has gone this far sideways is dragging, not scrolling.
const UPRIGHT_PIXELS = 30; // One that then goes this far up or down is scrolling after all.

let rows = new Map();

// An attribute may be named like a property of every object.
export const marksOf = (model, name) => (Object.hasOwn(model.marks, name) ? model.marks[name] : []);

// `onMove(name, value)` is called when the user moves a threshold. Without a value, it is the model's again.
export function layOutScores(model, choices, onMove) {
  const shown = shownAttributes(model, choices);
  const crop = model.crop_attribute ? [model.crop_attribute] : [];
  rows = new Map([...crop, ...shown].map((name) => [name, attributeRow(model, choices, name, onMove)]));
  const grouped = new Set(Object.values(model.groups).flat());
  const rule = choices.thresholdSet === "balanced" ? "" : " (at most one)";
  const sections = [
    ["", shown.filter((name) => !grouped.has(name))],
    ...Object.entries(model.groups).map(([name, members]) => [name + rule, members.filter((m) => rows.has(m))]),
    ["Below this threshold, there are no tags", crop],
  ];
  element("attributes").replaceChildren();
  for (const [title, names] of sections.filter(([, names]) => names.length)) {
    const block = document.createElement("div");
    if (title) block.append(withText("h3", title));
    block.append(...names.map((name) => rows.get(name)));
    element("attributes").append(block);
  }
  const used = new Set(shown.flatMap((name) => marksOf(model, name)));
  for (const line of element("marks").children) line.hidden = !used.has(line.dataset.mark);
}

export function showScores(model, choices, { scores, unknown = [] }, tags) {
  const thresholds = thresholdsOf(model, choices);
  for (const [name, row] of rows) {
    const [score, threshold] = unknown.includes(name) ? ["unknown", ""] : figures(scores[name], thresholds.get(name));
    row.classList.toggle("unknown", unknown.includes(name));
    row.classList.toggle("tagged", tags.includes(name));
    row.classList.toggle("moved", choices.overrides.has(name));
    row.querySelector(".bar").style.width = `${100 * scores[name]}%`;
    row.querySelector("input").value = thresholds.get(name);
    row.querySelector(".score").textContent = score;
    row.querySelector(".threshold").textContent = ` ${threshold}`;
  }
  element("unknown").hidden = !unknown.some((name) => rows.has(name));
}

function attributeRow(model, choices, name, onMove) {
  const row = fromTemplate("attribute-row");
  const slider = row.querySelector("input");
  row.querySelector(".name").textContent = name;
  for (const mark of marksOf(model, name)) {
    row.querySelector(".marks").append(Object.assign(withText("small", mark), { className: "mark" }));
  }
  slider.ariaLabel = `Threshold of ${name}`;
  slider.oninput = () => onMove(name, slider.valueAsNumber);
  followPointer(row.querySelector(".track"), slider, () => onMove.bind(null, name, choices.overrides.get(name)));
  return row;
}

// A range input jumps to the first touch, even one that starts a scroll. So the track takes the
// pointer events, and the input only the keyboard's. `remember()` returns what undoes a move.
function followPointer(track, slider, remember) {
  let drag; // {start, area, undo, sideways, lastY, scrolling}
  const move = ({ clientX, clientY, pointerType }) => {
    if (!drag) return;
    const upright = Math.abs(clientY - drag.start.clientY);
    drag.sideways = Math.max(drag.sideways, Math.abs(clientX - drag.start.clientX));
    // A stroke that set out sideways may turn into a scroll, which the browser then leaves to us.
    if (pointerType !== "mouse" && drag.moving && upright > Math.max(UPRIGHT_PIXELS, drag.sideways / 2)) {
      Object.assign(drag, { moving: false, scrolling: true }).undo();
    }
    if (drag.scrolling) scrollBy(0, drag.lastY - clientY);
    else drag.moving ||= pointerType === "mouse" || drag.sideways > Math.max(SIDEWAYS_PIXELS, 2 * upright);
    drag.lastY = clientY;
    if (!drag.moving) return;
    slider.value = (clientX - drag.area.left) / drag.area.width;
    slider.oninput();
  };
  track.onpointerdown = (event) => {
    if (event.button !== 0) return;
    drag = { start: event, area: track.getBoundingClientRect(), undo: remember(), sideways: 0 };
    track.setPointerCapture(event.pointerId);
    if (event.pointerType === "mouse") {
      event.preventDefault();
      slider.focus({ preventScroll: true });
    }
    move(event);
  };
  track.onpointermove = move;
  track.onpointercancel = () => drag?.moving && drag.undo();
  track.onlostpointercapture = () => (drag = undefined);
}
