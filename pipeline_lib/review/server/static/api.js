// The HTTP client. The token stays in this tab's URL, and every request repeats it.

export const token = new URLSearchParams(location.search).get("token") ?? "";

export class ApiError extends Error {
  // `status` is the HTTP status, or 0 if the server did not respond.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function buildUrl(path, query = {}) {
  const parameters = Object.entries({ ...query, token }).filter(([, value]) => value != null);
  return `${path}?${new URLSearchParams(parameters)}`;
}

async function sendRequest(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    const advice = "If it was stopped or restarted, open the URL that it prints in the terminal. Your earlier answers are saved.";
    throw new ApiError(`wordsight review is not responding. ${advice}`, 0);
  }
  const body = await response.json().catch(() => ({ error: `The server sent an invalid response (HTTP ${response.status}).` }));
  if (!response.ok) throw new ApiError(body.error, response.status);
  return body;
}

export function getJson(path, query) {
  return sendRequest(buildUrl(`/api/${path}`, query));
}

export function postJson(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(buildUrl(`/api/${path}`), { method: "POST", headers, body: JSON.stringify(body) });
}

// `variant` is "small", "large" or "evidence". Only the last needs `tag`.
export function getImageUrl(image, variant, tag) {
  return buildUrl(`/images/${image.id}/${variant}`, { tag });
}

// Returns a function that calls `load` and passes the result to `apply`, unless a later call was applied first.
export function createOrderedLoader(load, apply) {
  let requestCount = 0;
  let lastAppliedIndex = 0;
  return async () => {
    const index = ++requestCount;
    const result = await load();
    if (index < lastAppliedIndex) return;
    lastAppliedIndex = index;
    apply(result);
  };
}
