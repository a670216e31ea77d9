// Shows one match's original: an image with its box, or a video at its time.
const viewer = document.querySelector("dialog");
const VIDEO_WAIT_MS = 8000;
let viewed; // the match's place in `shown`

const linkTo = (card, base = location.href) => new URL(card.link, base).href;

// The page may have been opened through a link to its folder, and a browser takes ".." literally.
function loadOriginal(card, load) {
  const loaded = load(linkTo(card));
  return found.realFolder === "./" ? loaded : loaded.catch(() => load(linkTo(card, new URL(found.realFolder, location.href))));
}

async function loadImage(src) {
  const image = Object.assign(new Image(), { src });
  await new Promise((resolve, reject) => ([image.onload, image.onerror] = [resolve, reject]));
  return image;
}

// A record's time counts from the first frame, while the clock of a recorder's segment starts later.
async function loadVideo(src, time) {
  const video = Object.assign(document.createElement("video"), { src, controls: true });
  const until = (listen) =>
    new Promise((resolve, reject) => {
      listen(resolve);
      video.onerror = reject;
      setTimeout(reject, VIDEO_WAIT_MS);
    });
  const start = await until((done) => video.requestVideoFrameCallback((_, { mediaTime }) => done(mediaTime)));
  const isAtMatch = () => Math.abs(video.currentTime - start - time) < 0.02;
  // A time is rounded to the millisecond, and may so fall just before its frame.
  video.currentTime = start + time + 0.001;
  await until((done) => (video.onseeked = done));
  if (!isAtMatch()) throw new Error("The browser cannot go to that frame.");
  // The box belongs to one frame.
  video.ontimeupdate = () => video.parentElement?.querySelector("#box")?.toggleAttribute("hidden", !isAtMatch());
  return video;
}

async function openViewer(place) {
  const card = shown[place];
  if (!card) return;
  viewed = place;
  byId("original").textContent = card.path;
  if (card.link) byId("original").href = linkTo(card);
  else byId("original").removeAttribute("href");
  byId("place").textContent = card.place;
  byId("tags").replaceChildren(...tagElements(card));
  byId("unknown").textContent = card.unknown ? `Unknown: ${card.unknown.map((column) => attributes[column]).join(", ")}` : "";
  byId("stage").replaceChildren();
  byId("note").textContent = "";
  if (!viewer.open) viewer.showModal();
  remember();

  const load = card.time === null ? loadImage : (src) => loadVideo(src, card.time);
  const media = card.link && card.opens !== false && (await loadOriginal(card, load).catch(() => null));
  if (viewed !== place || !viewer.open) return;
  if (!media) return showCopy(card);
  byId("original").href = media.src;
  stage(media, card.size ?? [media.naturalWidth ?? media.videoWidth, media.naturalHeight ?? media.videoHeight], card.box);
}

function showCopy(card) {
  const preview = found.previews[card.preview];
  const source = preview ?? card.thumbnail;
  if (source) {
    const image = Object.assign(new Image(), { src: source });
    if (preview) stage(image, card.size, card.box);
    else byId("stage").append(image);
  }
  const cause =
    card.opens === false
      ? "A browser cannot show its format, or may not turn it upright."
      : `This browser cannot show ${card.time === null ? "the file" : "this frame"}, or the file is not where the page expects it.`;
  const copy = source ? " This is the page's own small copy." : "";
  const time = card.time === null ? "" : ` In a video player, go to ${card.time.toFixed(1)} seconds.`;
  byId("note").textContent = card.error ?? cause + copy + time;
}

function stage(media, [width, height], corners) {
  const frame = document.createElement("figure");
  frame.style.setProperty("--ratio", width / height);
  frame.append(media);
  if (corners) {
    const [x1, y1, x2, y2] = corners;
    const box = Object.assign(document.createElement("div"), { id: "box" });
    box.style.inset = [y1 / height, 1 - x2 / width, 1 - y2 / height, x1 / width].map((part) => `${100 * part}%`).join(" ");
    frame.append(box);
  }
  byId("stage").replaceChildren(frame);
}

byId("earlier").addEventListener("click", () => openViewer(viewed - 1));
byId("later").addEventListener("click", () => openViewer(viewed + 1));
byId("close").addEventListener("click", () => viewer.close());
viewer.addEventListener("close", () => {
  if (viewer.open) return;
  byId("stage").replaceChildren(); // Stops a video.
  if (history.state?.opensMatch) history.back();
  else remember();
});
viewer.addEventListener("keydown", ({ key, target }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && target.localName !== "video") openViewer(viewed + step);
});
