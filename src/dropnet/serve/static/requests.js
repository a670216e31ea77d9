// The page's requests, and the curl line that makes the same one.

const PATIENCE_MS = 20_000;
const SLOWEST_BYTES_PER_MS = 250;

export const absolute = (path) => new URL(path, location.href).href;

export function predictUrl(model, { thresholdSet = "f1", overrides = [], allTags, detect, boxes = [] }) {
  const options = [
    ...(thresholdSet === "f1" ? [] : [`thresholds=${thresholdSet}`]),
    ...[...overrides].map(([name, value]) => `threshold=${encodeURIComponent(name)}=${value}`),
    ...(allTags ? ["all_tags=true"] : []),
    ...(detect ? ["detect=true"] : []),
    ...boxes.map((box) => `box=${box}`),
  ];
  const query = options.length ? `?${options.join("&")}` : "";
  return absolute(`v1/models/${encodeURIComponent(model.name)}/predict${query}`);
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// An example is fetched from the service, so its line runs in any folder.
export function curlLine(url, { file, example }, needsKey) {
  const curl = needsKey ? 'curl -H "Authorization: Bearer $DROPNET_API_KEY"' : "curl";
  if (example) return `curl -sS ${quoted(absolute(example))} | ${curl} -sS --data-binary @- ${quoted(url)}`;
  // Without "./", a file named "-" would mean standard input.
  return `${curl} --data-binary ${quoted(`@./${file.name}`)} ${quoted(url)}`;
}

const noAnswer = (message) => ({ error: { code: "no_answer", message } });

// `fetch` fails alike for a service that is down and for a file that has changed or gone.
const isReadable = (file) => file.slice(0, 1).arrayBuffer().then(() => true, () => false);

// Resolves to the reply's JSON, or to {error} if there is none. A body is sent as a raw image.
export async function ask(url, key, body, read = (response) => response.json()) {
  const headers = { "Content-Type": "application/octet-stream" };
  if (key) headers.Authorization = `Bearer ${key.replace(/[^!-~]/g, "?")}`; // fetch would throw.
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), PATIENCE_MS + (body?.size ?? 0) / SLOWEST_BYTES_PER_MS);
  let response;
  try {
    response = await fetch(url, { method: body ? "POST" : "GET", headers, body, signal: stop.signal });
    if (response.ok) return await read(response);
    const { error } = await response.json();
    if (error.code && error.message) return { error };
  } catch {
    // The message below names the cause better than the browser's does.
  } finally {
    clearTimeout(timer);
  }
  if (body && !(await isReadable(body))) {
    return { error: { code: "unreadable_file", message: "The browser cannot read this file. If it has changed or moved, add it again." } };
  }
  if (stop.signal.aborted) return noAnswer("The service took too long to answer.");
  if (!response || response.ok) return noAnswer("The service cannot be reached. Check that it is running.");
  if (response.status === 413) return { error: { code: "body_too_large", message: "This file is too large." } };
  return noAnswer(`The service is not available (HTTP ${response.status}).`);
}
