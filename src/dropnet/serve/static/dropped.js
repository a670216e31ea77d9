// Turns what was dropped or pasted into files. A folder gives the images in it, at any depth.

export const MOST_FILES = 1000;
const IMAGE_NAME = /\.(jpe?g|jpe|jfif|png|webp|avif|hei[cf]|hif|tiff?|bmp|gif|p[pg]m)$/i;

const result = (call) => new Promise((resolve, reject) => call(resolve, reject));

async function* imagesIn(folder) {
  const [reader, entries] = [folder.createReader(), []];
  for (let some; (some = await result(reader.readEntries.bind(reader))).length; ) entries.push(...some);
  entries.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
    if (entry.isDirectory) yield* imagesIn(entry);
    else if (IMAGE_NAME.test(entry.name)) yield { file: await result(entry.file.bind(entry)), name: entry.fullPath.slice(1) };
  }
}

// Resolves to [{file, name}], and stops at one more than MOST_FILES.
export async function filesIn({ items }) {
  // The items are gone after the first `await`.
  const given = [...items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = [];
  for (const [entry, file] of given) {
    for await (const image of entry?.isDirectory ? imagesIn(entry) : [{ file }]) {
      if (found.push(image) > MOST_FILES) return found;
    }
  }
  return found;
}
