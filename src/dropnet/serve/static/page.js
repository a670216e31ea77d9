// The page's state, and what each control does to it.
import { showBoxes, startDrawing, stopDrawing } from "./boxes.js";
import { decideTags, isCrop } from "./decide.js";
import { MOST_FILES, filesIn } from "./dropped.js";
import { element, fromTemplate, setImage, withText } from "./elements.js";
import { examine, pictureOf } from "./examine.js";
import { ask, curlLine, predictUrl } from "./requests.js";
import { layOutScores, marksOf, showScores } from "./scores.js";

const TRANSIENT = ["busy", "internal_error", "invalid_api_key", "no_answer", "out_of_memory", "too_slow"];
const WATCH_MS = 3000;

let key = "";
let models = [];
let examples = {};
let model;
let images = []; // {file, name, example, row, picture, boxes, detect, answer, selected}
let chosen;
let sending = false;
const choices = { thresholdSet: "f1", overrides: new Map(), allTags: false };
const overridesByModel = new Map();

const subjectOf = ({ subject }) => subject ?? "person or face";
const subjectsOf = ({ subject }) => (subject === "face" ? "faces" : "people");
const recordOf = ({ answer, selected }) => answer?.results?.[selected];
const boxedOf = ({ answer }) => answer?.results?.filter(({ box }) => box) ?? [];
const errorOf = (image) => image.answer?.error ?? recordOf(image)?.error;
const canRetry = (image) => TRANSIENT.includes(errorOf(image)?.code);
const tagsOf = (image) => decideTags(model, choices, recordOf(image));

function statusOf(image) {
  if (!image.answer) return "Tagging…";
  const record = recordOf(image);
  const reason = errorOf(image) ?? record.withheld;
  if (reason) return reason.message;
  if (!isCrop(model, choices, record)) return `It does not look like one ${subjectOf(model)}.`;
  return tagsOf(image).length ? "" : "No score reaches its threshold.";
}

// What the user can do on this page about a picture that is no crop for this model.
function adviceFor(image) {
  const record = recordOf(image);
  if (image.answer?.otherModel) return `This may be a ${image.answer.otherModel.subject}, which another model tags.`;
  if (!record?.scores || record.withheld || record.box) return "";
  if (isCrop(model, choices, record) && !image.answer.mayBePhoto && !image.detect) return "";
  const nobody = image.answer.detected === 0 ? `The detector found no ${subjectOf(model)}. ` : "";
  const detector = model.detects ? "" : " A service that is started with --detect finds the boxes itself.";
  return `${nobody}If this is a whole photo, choose “Draw a box” and drag it around one ${subjectOf(model)}.${detector}`;
}

// Says what the tags are of, since no rule tells every photo from a crop.
function captionOf(image, drawing) {
  const count = boxedOf(image).length;
  if (drawing) return "Drag a box. Or move one with the arrow keys, resize it with Shift and the arrow keys, and press Enter.";
  if (count) return count > 1 ? `Box ${image.selected + 1} of ${count}. Click another to see its tags.` : "";
  if (!isCrop(model, choices, recordOf(image))) return "";
  return `The whole picture is tagged as one ${subjectOf(model)}. If it shows several, each needs a box.`;
}

function showRow(image) {
  const count = boxedOf(image).length;
  const summary = image.row.querySelector("small");
  summary.textContent = count > 1 ? `${count} boxes` : statusOf(image) || tagsOf(image).join(", ");
  summary.className = errorOf(image) ? "problem" : "quiet";
  image.row.querySelector("button").ariaCurrent = String(image === chosen);
  setImage(image.row.querySelector("img"), image.picture?.url);
}

function showPicture(image) {
  const boxed = image.picture?.url ? boxedOf(image) : [];
  const drawing = element("stage").classList.contains("drawing");
  // No threshold changes this, so that the layout stays still under a drag.
  const isPhoto = drawing || boxed.length || image.boxes.length || image.answer?.rejected || image.answer?.mayBePhoto;
  element("summary").classList.toggle("photo", Boolean(isPhoto));
  setImage(element("picture"), image.picture?.url);
  if (image.picture?.url) element("stage").style.setProperty("--aspect", image.picture.width / image.picture.height);
  element("stage").hidden = element("draw").hidden = !image.picture?.url;
  element("draw").ariaPressed = String(drawing);
  element("whole").hidden = !image.boxes.length && !boxed.length;
  element("detect").hidden = !(model.detects && image.answer?.results) || Boolean(image.answer.detect);
  showBoxes(boxed, image.picture, image.selected, (index) => {
    image.selected = index;
    show();
    element("boxes").children[index].focus();
  });
  element("box-number").textContent = captionOf(image, drawing);
}

function showCommand(image) {
  const url = predictUrl(model, { ...choices, detect: image.answer?.detect, boxes: image.boxes });
  element("curl").textContent = curlLine(url, image, Boolean(key));
  element("curl-note").textContent = [
    image.example ? "" : `Run it in the folder that holds ${image.file.name}, or put the file's path after the @.`,
    key ? "Set DROPNET_API_KEY to your key first." : "",
  ].join(" ");
  element("copy").textContent = "Copy";
}

function tagItem(tag) {
  const item = withText("li", tag);
  item.dataset.marks = marksOf(model, tag).join(", ");
  return item;
}

function show() {
  images.forEach(showRow);
  element("clear").hidden = element("detail").hidden = !chosen;
  if (!chosen) return;
  const [scores, tags, other] = [recordOf(chosen)?.scores, tagsOf(chosen), chosen.answer?.otherModel];
  element("name").textContent = chosen.name;
  element("tags").replaceChildren(...tags.map(tagItem));
  element("status").textContent = statusOf(chosen);
  element("status").className = errorOf(chosen) ? "problem" : "quiet";
  element("advice").textContent = adviceFor(chosen);
  element("switch").hidden = !other;
  element("switch").textContent = `Switch to ${other?.name}`;
  element("retry").hidden = !canRetry(chosen);
  element("reset").hidden = !choices.overrides.size;
  element("scores").hidden = !scores;
  if (scores) showScores(model, choices, recordOf(chosen), tags);
  showPicture(chosen);
  showCommand(chosen);
}

function layOut() {
  layOutScores(model, choices, (name, value) => {
    if (value === undefined) choices.overrides.delete(name);
    else choices.overrides.set(name, value);
    show();
  });
  show();
}

// One at a time, so that a dropped folder of photos stays within every limit.
async function sendUntagged() {
  show();
  if (sending) return;
  sending = true;
  if (images.some(({ answer }) => !answer)) noticeRestart();
  for (let image; (image = images.find(({ answer }) => !answer)); ) {
    const [askedModel, askedBoxes] = [model, image.boxes];
    if (!image.picture?.url) image.picture = await pictureOf(image.file, key);
    showRow(image);
    if (image === chosen) showPicture(image);
    const answer = image.picture.error ? image.picture : await examine(image, askedModel, models, key);
    if (askedModel !== model || askedBoxes !== image.boxes) continue;
    image.answer = answer;
    const firstCrop = answer.results?.findIndex((record) => isCrop(model, choices, record));
    image.selected = askedBoxes.length ? askedBoxes.length - 1 : Math.max(firstCrop ?? 0, 0);
    // The rest would fail in the same way, each after its own wait.
    const stops = ["no_answer", "invalid_api_key"].includes(answer.error?.code);
    if (stops) for (const other of images) other.answer ??= answer;
    if (answer.error?.code === "invalid_api_key") element("key-form").hidden = false;
    if (stops || image === chosen) show();
    else showRow(image);
  }
  sending = false;
}

function tagAgain(some) {
  for (const image of some) image.answer = undefined;
  sendUntagged();
}

function choose(image) {
  stopDrawing();
  chosen = image;
  show();
}

function addFiles(files) {
  if (!model || !files.length) return;
  const tooMany = files.length > MOST_FILES;
  showNotice(tooMany && `The page takes ${MOST_FILES.toLocaleString("en")} images at a time. For more, use dropnet tag.`);
  if (tooMany) return;
  const added = files.map(({ file, name = file.name, example }) => {
    const image = { file, name, example, boxes: [], selected: 0, row: fromTemplate("image-row") };
    image.row.querySelector("b").textContent = name;
    image.row.querySelector("button").onclick = () => choose(image);
    return image;
  });
  images.unshift(...added);
  element("images").prepend(...added.map(({ row }) => row));
  choose(added[0]);
  sendUntagged();
}

async function addDropped(transfer) {
  if (!transfer.files.length) return;
  const files = await filesIn(transfer).catch(() => showNotice("The browser cannot read that folder."));
  if (files?.length === 0) showNotice("That folder holds no images.");
  addFiles(files ?? []);
}

function chooseModel(name) {
  model = models.find((each) => each.name === name) ?? models[0];
  element("model").selectedIndex = models.indexOf(model);
  element("threshold-set").replaceChildren(...Object.keys(model.thresholds).map((set) => new Option(set)));
  element("threshold-set").value = choices.thresholdSet;
  element("runs-on").textContent = `${model.precision} on ${model.device}`;
  element("invitation").textContent = `Drop or paste ${model.detects ? "photos, or " : ""}crops of one ${subjectOf(model)} each.`;
  element("examples").hidden = !examples[model.subject]?.length;
  const hidden = model.attributes.length - model.tag_attributes.length - Boolean(model.crop_attribute);
  element("all-tags").parentElement.hidden = !hidden;
  element("hidden-count").textContent = hidden;
  element("detect").textContent = `Find ${subjectsOf(model)}`;
  // A restarted service may have other attributes under this name.
  const moved = [...(overridesByModel.get(model.name) ?? [])];
  choices.overrides = new Map(moved.filter(([attribute]) => model.attributes.includes(attribute)));
  overridesByModel.set(model.name, choices.overrides);
  for (const image of images) image.answer = undefined;
  layOut();
  sendUntagged();
}

function showNotice(message, retry) {
  element("notice").hidden = !message;
  element("notice").firstElementChild.textContent = message;
  Object.assign(element("notice").lastElementChild, { hidden: !retry, onclick: retry });
}

async function connect() {
  const answer = await ask("v1/models", key);
  const needsKey = answer.error?.code === "invalid_api_key";
  element("key-form").hidden = !needsKey;
  if (needsKey) return showNotice(key && "That key is wrong.");
  showNotice(answer.error?.message, connect);
  if (answer.error) return;
  [models, examples] = [answer.models, await ask("examples.json")];
  element("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  element("workspace").hidden = false;
  chooseModel(model?.name ?? "pedestrian");
}

// The service may have been started again, with a detector or with other models.
async function noticeRestart() {
  if (!model) return;
  const answer = await ask("v1/models", key);
  if (answer.models && JSON.stringify(answer.models) !== JSON.stringify(models)) connect();
}

async function addExamples() {
  const paths = examples[model.subject];
  const asFile = (path) => async (response) => new File([await response.blob()], path.split("/").pop());
  const files = await Promise.all(paths.map((path) => ask(path, "", undefined, asFile(path))));
  const failure = files.find(({ error }) => error);
  showNotice(failure?.error.message, addExamples);
  if (!failure) addFiles(files.map((file, index) => ({ file, example: paths[index] })));
}

function setBoxes(image, boxes, detect) {
  Object.assign(image, { boxes, detect });
  tagAgain([image]);
}

element("key-form").onsubmit = (event) => {
  event.preventDefault();
  key = element("key").value.trim();
  connect();
};
element("model").onchange = ({ target }) => chooseModel(models[target.selectedIndex].name);
element("switch").onclick = () => chooseModel(chosen.answer.otherModel.name);
element("threshold-set").onchange = ({ target }) => {
  choices.thresholdSet = target.value;
  layOut();
};
element("all-tags").onchange = ({ target }) => {
  choices.allTags = target.checked;
  layOut();
};
element("reset").onclick = () => {
  choices.overrides.clear();
  show();
};
element("retry").onclick = () => tagAgain(images.filter(canRetry));
element("draw").onclick = () => {
  const image = chosen;
  if (element("draw").ariaPressed === "true") stopDrawing();
  else {
    startDrawing(image.picture, (box) => {
      if (box) setBoxes(image, [...boxedOf(image).map((record) => record.box), box]);
      else show();
      element("draw").focus({ preventScroll: true });
    });
  }
  show();
};
element("detect").onclick = () => setBoxes(chosen, [], true);
element("whole").onclick = () => setBoxes(chosen, [], false);
element("choose").onclick = () => element("files").click();
element("files").onchange = ({ target }) => {
  addFiles([...target.files].map((file) => ({ file })));
  target.value = "";
};
element("examples").onclick = addExamples;
element("clear").onclick = () => {
  for (const { picture } of images) URL.revokeObjectURL(picture?.url);
  images = [];
  element("images").replaceChildren();
  choose(undefined);
};
element("copy").onclick = () => {
  getSelection().selectAllChildren(element("curl"));
  // Over plain HTTP, browsers offer navigator.clipboard only on localhost.
  element("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
};
document.onpaste = ({ clipboardData }) => addDropped(clipboardData);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addDropped(event.dataTransfer);
};
window.onfocus = noticeRestart;
// Each look is a line in the service's log, so the page watches only while it advises a restart.
setInterval(() => {
  if (!document.hidden && chosen && !model.detects && adviceFor(chosen)) noticeRestart();
}, WATCH_MS);

connect();
