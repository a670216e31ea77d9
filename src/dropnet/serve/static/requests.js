// The page's requests, and the curl line that makes the same one.

export function predictUrl(modelName, thresholdSet = "f1", overrides = new Map()) {
  const options = thresholdSet === "f1" ? [] : [`thresholds=${thresholdSet}`];
  for (const [name, value] of overrides) options.push(`threshold=${encodeURIComponent(name)}=${value}`);
  const url = new URL(`v1/models/${encodeURIComponent(modelName)}/predict`, location.href);
  url.search = options.join("&");
  return url.href;
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curlLine(url, fileName, needsKey) {
  const key = needsKey ? ' -H "Authorization: Bearer $DROPNET_API_KEY"' : "";
  // Without "./", a file named "-" would mean standard input.
  return `curl${key} --data-binary ${quoted(`@./${fileName}`)} ${quoted(url)}`;
}

// Resolves to the answer's JSON, or to {error} if there is none. A body is sent as a raw image.
export async function ask(url, key, body) {
  const headers = { "Content-Type": "application/octet-stream" };
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    return await (await fetch(url, { method: body ? "POST" : "GET", headers, body })).json();
  } catch (error) {
    return { error: { code: "no_answer", message: `The request got no answer: ${error.message}` } };
  }
}
