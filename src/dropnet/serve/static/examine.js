// Finds out what a dropped file is: a crop, a whole photo, or a crop for another model.
import { isCrop } from "./decide.js";
import { ask, predictUrl } from "./requests.js";

const DEFAULTS = { thresholdSet: "f1", overrides: [] };
const LARGEST_CROP = 400; // pixels. A larger picture may be a whole photo, whatever the model says.
const WIDEST_CROP = Math.log(1.3); // against the model's input. For people, a 2:3 photo is wider.

// Browsers agree with the service on which way up a picture is only for a JPEG file's EXIF.
async function isPlainJpeg(file) {
  const start = await file.slice(0, 2 ** 18).arrayBuffer().catch(() => new ArrayBuffer());
  const text = new TextDecoder("latin1").decode(start);
  return text.startsWith("\xff\xd8") && !text.includes("tiff:Orientation");
}

// Resolves to {url, width, height} or {error}. The service draws what the browser may get wrong.
export async function pictureOf(file, key) {
  if (await isPlainJpeg(file)) {
    const image = Object.assign(new Image(), { src: URL.createObjectURL(file) });
    if (await new Promise((done) => ([image.onload, image.onerror] = [() => done(true), () => done(false)]))) {
      return { url: image.src, width: image.naturalWidth, height: image.naturalHeight };
    }
    URL.revokeObjectURL(image.src);
  }
  const { error, jpeg, width, height } = await ask("v1/preview", key, file);
  return error ? { error } : { url: `data:image/jpeg;base64,${jpeg}`, width, height };
}

// Resolves to {error}, or to {results, detect, detected, rejected, mayBePhoto, otherModel}.
// The image's `detect` is the user's choice, and undefined until there is one.
export async function examine({ file, picture, boxes, detect }, model, models, key) {
  const send = (to, options) => {
    // The page applies the crop threshold itself, so that it can be moved like the others.
    const overrides = to.crop_attribute ? [[to.crop_attribute, 0]] : [];
    return ask(predictUrl(to, { overrides, ...options }), key, file);
  };
  const whole = await send(model, { boxes });
  if (whole.error || boxes.length) return whole;

  const accepted = isCrop(model, DEFAULTS, whole.results[0]);
  const { width, height } = picture;
  const widening = ({ input_size: size }) => Math.log((width / height) * (size.height / size.width));
  const large = Math.max(width, height) > LARGEST_CROP;
  const mayBePhoto = widening(model) > WIDEST_CROP;
  if (model.detects && detect !== false) {
    const found = await send(model, { detect: true });
    if (found.error) return found;
    const boxed = found.results.filter(({ box }) => box);
    const isPart = ({ box: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1) < (width * height) / 2;
    // A crop may have bystanders, but its own person or face fills it.
    const staysWhole = accepted && !boxed.every(isPart) && (boxed.length === 1 || !(large || mayBePhoto));
    const isSure = boxed.length > 1 || isCrop(model, DEFAULTS, boxed[0]);
    if (detect ? boxed.length : isSure && !staysWhole) return { ...found, detect: true };
    whole.detected = boxed.length;
  }

  const misfit = (each) => Math.abs(widening(each));
  for (const other of models.filter(({ subject }) => subject && subject !== model.subject)) {
    if (accepted && misfit(other) >= misfit(model) - 0.3) continue;
    if (large && width > 1.2 * height) continue;
    const { results } = await send(other, {});
    if (isCrop(other, DEFAULTS, results?.[0])) return { ...whole, otherModel: other };
  }
  return { ...whole, rejected: !accepted, mayBePhoto: mayBePhoto && !whole.detected };
}
