// HTTP requests to the server. A failed request throws an Error. If the server responded, the
// Error has the response's text as its `message` and the HTTP status code as its `status`.

/**
 * Returns `path` with a query string.
 * @param {string} path
 * @param {object} [parameters] Query parameters. Null and undefined values are omitted.
 * @returns {string}
 */
export function buildUrl(path, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null);
  return `${path}?${new URLSearchParams(entries)}`;
}

/**
 * Fetches `url`, and throws an Error unless the response has a success status.
 * @param {string} url
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not respond. Check that vidsift serve is still running.");
  });
  if (response.ok) return response;
  const text = await response.text();
  const message = text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  throw Object.assign(new Error(message), { status: response.status });
}

/** Posts `body` to `path` as JSON, and resolves to the Response. */
export function sendPostRequest(path, body) {
  return sendRequest(path, { method: "POST", body: JSON.stringify(body) });
}

/** Gets `path` with the query `parameters`, and resolves to the parsed JSON response. */
export async function getJson(path, parameters) {
  const response = await sendRequest(buildUrl(path, parameters));
  return response.json();
}

/** Posts `body` to `path` as JSON, and resolves to the parsed JSON response. */
export async function postJson(path, body) {
  const response = await sendPostRequest(path, body);
  return response.json();
}
