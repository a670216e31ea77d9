// The table of scores, each with a marker that moves its threshold.
import { figures, shownAttributes, thresholdsOf } from "./decide.js";
import { element, fromTemplate, withText } from "./elements.js";

const SIDEWAYS_PIXELS = 10; // A finger that has gone this far sideways is dragging, not scrolling.

let rows = new Map();

// An attribute may be named like a property of every object.
export const marksOf = (model, name) => (Object.hasOwn(model.marks, name) ? model.marks[name] : []);

// `onMove(name, value)` is called when the user moves a threshold.
export function layOutScores(model, choices, onMove) {
  const shown = shownAttributes(model, choices);
  const crop = model.crop_attribute ? [model.crop_attribute] : [];
  rows = new Map([...crop, ...shown].map((name) => [name, attributeRow(model, name, onMove)]));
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
    row.classList.toggle("tagged", tags.includes(name));
    row.classList.toggle("moved", choices.overrides.has(name));
    row.querySelector(".bar").style.width = `${100 * scores[name]}%`;
    row.querySelector("input").value = thresholds.get(name);
    row.querySelector(".score").textContent = score;
    row.querySelector(".threshold").textContent = ` ${threshold}`;
  }
}

function attributeRow(model, name, onMove) {
  const row = fromTemplate("attribute-row");
  const slider = row.querySelector("input");
  row.querySelector(".name").textContent = name;
  for (const mark of marksOf(model, name)) {
    row.querySelector(".marks").append(Object.assign(withText("small", mark), { className: "mark" }));
  }
  slider.ariaLabel = `Threshold of ${name}`;
  slider.oninput = () => onMove(name, slider.valueAsNumber);
  followPointer(row.querySelector(".track"), slider);
  return row;
}

// A range input jumps to the first touch, even one that starts a scroll. So the track takes the
// pointer events, and the input only the keyboard's.
function followPointer(track, slider) {
  let drag; // {startX, startY, area, moving}
  const move = ({ clientX, clientY }) => {
    if (!drag) return;
    const sideways = Math.abs(clientX - drag.startX);
    drag.moving ||= sideways > Math.max(SIDEWAYS_PIXELS, 2 * Math.abs(clientY - drag.startY));
    if (!drag.moving) return;
    slider.value = (clientX - drag.area.left) / drag.area.width;
    slider.oninput();
  };
  track.onpointerdown = (event) => {
    if (event.button !== 0) return;
    const moving = event.pointerType === "mouse";
    drag = { startX: event.clientX, startY: event.clientY, area: track.getBoundingClientRect(), moving };
    track.setPointerCapture(event.pointerId);
    if (moving) {
      event.preventDefault();
      slider.focus({ preventScroll: true });
    }
    move(event);
  };
  track.onpointermove = move;
  track.onlostpointercapture = () => (drag = undefined);
}
