// Names come from files and models, so they reach the page only as textContent or attributes.
import { decideTags } from "./decide.js";
import { ask, curlLine, predictUrl } from "./requests.js";

const element = (id) => document.getElementById(id);
const fromTemplate = (id) => element(id).content.firstElementChild.cloneNode(true);
const withText = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

let key = "";
let models = [];
let examples = new Map();
let model;
let crops = []; // {file, picture, row, record}
let chosen;
let attributeRows = new Map();
let sending = false;
const overrides = new Map();

const thresholdSet = () => element("threshold-set").value;
const thresholds = () => new Map([...Object.entries(model.thresholds[thresholdSet()]), ...overrides]);

function tagsOf({ record }) {
  if (!record?.scores || record.withheld) return [];
  return decideTags(model, thresholdSet(), thresholds(), record.scores);
}

// An attribute may be named like a property of every object.
const marksOf = (name) => (Object.hasOwn(model.marks, name) ? model.marks[name] : []);

function markLabels(name) {
  return marksOf(name).map((mark) => Object.assign(withText("small", mark), { className: "mark" }));
}

function tagItem(tag) {
  const item = withText("li", tag);
  item.dataset.marks = marksOf(tag).join(", ");
  return item;
}

function statusOf(crop) {
  if (!crop.record) return "Tagging…";
  const reason = crop.record.error ?? crop.record.withheld;
  return reason?.message ?? (tagsOf(crop).length ? "" : "No score reaches its threshold.");
}

function showCrop(crop) {
  crop.row.querySelector("small").textContent = statusOf(crop) || tagsOf(crop).join(", ");
  crop.row.querySelector("small").className = crop.record?.error ? "problem" : "quiet";
  crop.row.querySelector("button").ariaCurrent = String(crop === chosen);
}

function show() {
  crops.forEach(showCrop);
  element("clear").hidden = element("detail").hidden = !chosen;
  if (!chosen) return;
  const { file, picture, record } = chosen;
  const tags = tagsOf(chosen);
  if (element("picture").src !== picture) element("picture").src = picture;
  element("name").textContent = file.name;
  element("tags").replaceChildren(...tags.map(tagItem));
  element("status").textContent = statusOf(chosen);
  element("status").className = record?.error ? "problem" : "quiet";
  element("retry").hidden = !["busy", "no_answer", "too_slow"].includes(record?.error?.code);
  element("reset").hidden = !overrides.size;
  element("scores").hidden = !record?.scores;
  if (record?.scores) showScores(record.scores, tags);
  const url = predictUrl(model.name, thresholdSet(), overrides);
  element("curl").textContent = curlLine(url, file.name, Boolean(key));
  element("copy").textContent = "Copy";
}

function showScores(scores, tags) {
  for (const [name, threshold] of thresholds()) {
    const row = attributeRows.get(name);
    row.classList.toggle("tagged", tags.includes(name));
    row.classList.toggle("moved", overrides.has(name));
    row.querySelector(".bar").style.width = `${100 * scores[name]}%`;
    row.querySelector("input").value = threshold;
    row.querySelector(".score").textContent = scores[name].toFixed(2);
    const sign = scores[name] >= threshold ? "≥" : "<";
    row.querySelector(".threshold").textContent = ` ${sign} ${threshold.toFixed(2)}`;
  }
}

function attributeRow(name) {
  const row = fromTemplate("attribute-row");
  const slider = row.querySelector("input");
  row.querySelector(".name").textContent = name;
  row.querySelector(".marks").append(...markLabels(name));
  slider.ariaLabel = `Threshold of ${name}`;
  slider.oninput = () => {
    overrides.set(name, slider.valueAsNumber);
    show();
  };
  return row;
}

function layOutAttributes() {
  attributeRows = new Map(model.attributes.map((name) => [name, attributeRow(name)]));
  const grouped = new Set(Object.values(model.groups).flat());
  const alone = model.attributes.filter((name) => !grouped.has(name));
  const rule = thresholdSet() === "balanced" ? "" : " (at most one)";
  const groups = Object.entries(model.groups).map(([name, members]) => [name + rule, members]);
  const used = new Set(Object.values(model.marks).flat());
  for (const line of element("marks").children) line.hidden = !used.has(line.dataset.mark);
  element("attributes").replaceChildren();
  for (const [title, names] of [["", alone], ...groups]) {
    const block = document.createElement("div");
    if (title) block.append(withText("h3", title));
    block.append(...names.map((name) => attributeRows.get(name)));
    element("attributes").append(block);
  }
}

// One at a time, so that a dropped folder of photos stays within every limit.
async function sendUntagged() {
  if (sending) return;
  sending = true;
  for (let crop; (crop = crops.find(({ record }) => !record)); ) {
    const asked = model;
    const answer = await ask(predictUrl(asked.name), key, crop.file);
    if (asked !== model) continue;
    crop.record = answer.results?.[0] ?? answer;
    if (crop === chosen) show();
    else showCrop(crop);
  }
  sending = false;
}

function addFiles(files) {
  if (!model || !files.length) return;
  const added = [...files].map((file) => {
    const crop = { file, picture: URL.createObjectURL(file), row: fromTemplate("crop-row") };
    crop.row.querySelector("img").src = crop.picture;
    crop.row.querySelector("b").textContent = file.name;
    crop.row.querySelector("button").onclick = () => {
      chosen = crop;
      show();
    };
    return crop;
  });
  crops.unshift(...added);
  element("crops").prepend(...added.map(({ row }) => row));
  chosen = added[0];
  show();
  sendUntagged();
}

function chooseModel() {
  model = models[element("model").selectedIndex];
  const sets = Object.keys(model.thresholds);
  const set = thresholdSet() || "f1";
  element("threshold-set").replaceChildren(...sets.map((name) => new Option(name)));
  element("threshold-set").value = set;
  element("runs-on").textContent = `${model.precision} on ${model.device}`;
  element("examples").hidden = !examples.get(model.name)?.length;
  overrides.clear();
  for (const crop of crops) crop.record = undefined;
  layOutAttributes();
  show();
  sendUntagged();
}

async function connect() {
  const answer = await ask("v1/models", key);
  const needsKey = answer.error?.code === "invalid_api_key";
  element("key-form").hidden = !(answer.error && (needsKey || key));
  element("notice").hidden = !answer.error || (needsKey && !key);
  element("notice").textContent = needsKey ? "That key is wrong." : answer.error?.message;
  if (answer.error) return;
  examples = new Map(Object.entries(await ask("examples.json")));
  models = answer.models;
  element("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  element("model").selectedIndex = Math.max(models.findIndex(({ name }) => name === "pedestrian"), 0);
  element("workspace").hidden = false;
  chooseModel();
}

element("key-form").onsubmit = (event) => {
  event.preventDefault();
  key = element("key").value.trim();
  connect();
};
element("model").onchange = chooseModel;
element("threshold-set").onchange = () => {
  layOutAttributes();
  show();
};
element("reset").onclick = () => {
  overrides.clear();
  show();
};
element("retry").onclick = () => {
  chosen.record = undefined;
  show();
  sendUntagged();
};
element("choose").onclick = () => element("files").click();
element("files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
element("examples").onclick = async () => {
  const load = async (path) => new File([await (await fetch(path)).blob()], path.split("/").pop());
  addFiles(await Promise.all(examples.get(model.name).map(load)));
};
element("clear").onclick = () => {
  for (const { picture } of crops) URL.revokeObjectURL(picture);
  [crops, chosen] = [[], undefined];
  element("crops").replaceChildren();
  show();
};
element("copy").onclick = () => {
  getSelection().selectAllChildren(element("curl"));
  // Over plain HTTP, browsers offer navigator.clipboard only on localhost.
  element("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
};
document.onpaste = ({ clipboardData }) => addFiles(clipboardData.files);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addFiles(event.dataTransfer.files);
};

connect();
