// Shows one match's original: an image with its box, or a video at its time.
const viewer = document.querySelector("dialog");
let viewed; // the match's place in `shown`

function linkTo(card, base = location.href) {
  // A time is rounded to the millisecond, and may so fall just before its frame.
  return new URL(card.link, base).href + (card.time === null ? "" : `#t=${(card.time + 0.001).toFixed(3)}`);
}

// Looks for the file from where the page is now, and then from where it was written.
async function loadOriginal(card, kind) {
  const links = card.link ? new Set([linkTo(card), linkTo(card, found.writtenIn)]) : [];
  for (const link of links) {
    const media = document.createElement(kind);
    const loaded = await new Promise((resolve) => {
      media.onload = media.onloadeddata = () => resolve(media.naturalWidth || media.videoWidth);
      media.onerror = () => resolve(false);
      media.src = link;
    });
    if (loaded) return media;
  }
  throw new Error("The file cannot be opened.");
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

  const media = await loadOriginal(card, card.time === null ? "img" : "video").catch(() => null);
  if (viewed !== place || !viewer.open) return;
  if (!media) return showCopy(card);
  byId("original").href = media.src;
  stage(media, card.size ?? [media.naturalWidth ?? media.videoWidth, media.naturalHeight ?? media.videoHeight], card.box);
  if (card.time !== null) {
    media.controls = true;
    // The box belongs to one frame.
    const box = byId("box");
    media.ontimeupdate = () => box && (box.hidden = Math.abs(media.currentTime - card.time) > 0.02);
  }
}

function showCopy(card) {
  const source = card.preview ?? card.thumbnail;
  if (source) {
    const image = Object.assign(new Image(), { src: source });
    if (card.preview) stage(image, card.size, card.box);
    else byId("stage").append(image);
  }
  const copy = source ? " This is the page's own small copy." : "";
  const time = card.time === null ? "" : ` In a video player, go to ${card.time.toFixed(1)} seconds.`;
  byId("note").textContent = card.error ?? `The file has moved, or this browser cannot show its format.${copy}${time}`;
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
viewer.addEventListener("close", () => viewer.open || byId("stage").replaceChildren()); // Stops a video.
viewer.addEventListener("keydown", ({ key, target }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && target.localName !== "video") openViewer(viewed + step);
});
