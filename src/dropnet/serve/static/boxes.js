// The boxes over the picture: those that have records, and one that is being drawn.
import { element, withText } from "./elements.js";

const SMALLEST_PIXELS = 6; // on the screen. Anything less was a click.
const KEY_STEPS = 50; // across the picture
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [1, -1], ArrowDown: [1, 1] }; // axis and direction

function place(target, [x1, y1, x2, y2], { width, height }) {
  const percent = (length, whole) => `${(100 * length) / whole}%`;
  Object.assign(target.style, {
    left: percent(x1, width),
    top: percent(y1, height),
    width: percent(x2 - x1, width),
    height: percent(y2 - y1, height),
  });
}

export function showBoxes(records, picture, selected, onSelect) {
  const buttons = records.map(({ box }, index) => {
    const button = document.createElement("button");
    button.append(withText("span", index + 1));
    button.ariaLabel = `Box ${index + 1}`;
    button.ariaCurrent = String(index === selected);
    button.onclick = () => onSelect(index);
    place(button, box, picture);
    // Smaller boxes lie on top, so that each can be clicked.
    const area = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
    button.style.zIndex = records.filter((other) => area(other.box) > area(box)).length;
    return button;
  });
  element("boxes").replaceChildren(...buttons);
}

export function stopDrawing() {
  const stage = element("stage");
  stage.classList.remove("drawing");
  stage.onpointerdown = stage.onpointermove = stage.onpointerup = stage.onpointercancel = stage.onkeydown = null;
  element("outline").hidden = true;
}

// The arrow keys move an outline, and with Shift they move its lower right corner.
function followKeys(picture, finish) {
  const sides = [picture.width, picture.height];
  const steps = [20, 10, 30, 40];
  const box = () => steps.map((step, index) => Math.round((step / KEY_STEPS) * sides[index % 2]));
  const draw = () => {
    element("outline").hidden = false;
    place(element("outline"), box(), picture);
  };
  element("stage").onkeydown = (event) => {
    if (event.key in ARROWS) {
      const [axis, direction] = ARROWS[event.key];
      const [start, end] = [steps[axis] + (event.shiftKey ? 0 : direction), steps[axis + 2] + direction];
      if (0 <= start && start < end && end <= KEY_STEPS) [steps[axis], steps[axis + 2]] = [start, end];
      draw();
    } else if (event.key === "Enter" && element("outline").hidden) draw();
    else if (event.key === "Enter") finish(box());
    else if (event.key === "Escape") finish();
    else return;
    event.preventDefault();
  };
  element("stage").focus();
  if (element("stage").matches(":focus-visible")) draw();
}

// Lets the user draw one box. `onDone` gets its corners in the picture's pixels, or nothing.
export function startDrawing(picture, onDone) {
  const stage = element("stage");
  stage.classList.add("drawing");
  const finish = (box) => {
    stopDrawing();
    onDone(box);
  };
  followKeys(picture, finish);
  stage.onpointerdown = (start) => {
    start.preventDefault();
    stage.setPointerCapture(start.pointerId);
    const area = stage.getBoundingClientRect();
    const inside = (fraction, whole) => Math.round(Math.min(Math.max(fraction, 0), 1) * whole);
    const x = ({ clientX }) => inside((clientX - area.left) / area.width, picture.width);
    const y = ({ clientY }) => inside((clientY - area.top) / area.height, picture.height);
    const boxTo = (end) => [Math.min, Math.max].flatMap((pick) => [pick(x(start), x(end)), pick(y(start), y(end))]);
    stage.onpointermove = (event) => {
      element("outline").hidden = false;
      place(element("outline"), boxTo(event), picture);
    };
    stage.onpointercancel = () => finish();
    stage.onpointerup = (end) => {
      const shortest = Math.min(Math.abs(end.clientX - start.clientX), Math.abs(end.clientY - start.clientY));
      if (shortest >= SMALLEST_PIXELS) return finish(boxTo(end));
      stopDrawing();
      startDrawing(picture, onDone);
    };
  };
}
