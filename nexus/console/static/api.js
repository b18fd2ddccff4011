// Calls /api/v1.

import { currentToken } from "./session.js";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status; // The status is 0 if there was no answer.
  }
}

export async function send(path, { headers = {}, ...options } = {}) {
  const token = await currentToken();
  if (token) headers = { Authorization: `Bearer ${token}`, ...headers };
  let response;
  try {
    response = await fetch(`api/v1/${path}`, { headers, cache: "no-store", ...options });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ApiError("The server cannot be reached.", 0);
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const error = new ApiError(problem.detail ?? `The server answered ${response.status}.`, response.status);
  throw Object.assign(error, { hasLogin: response.headers.has("Nexus-Login") });
}

export async function get(path, signal) {
  return (await send(path, { signal })).json();
}

export async function post(path, body = {}, headers = {}) {
  const text = typeof body === "string" ? body : JSON.stringify(body);
  const options = { method: "POST", body: text, headers: { "Content-Type": "application/json", ...headers } };
  return (await send(path, options)).json();
}

/** Cancels or retries all that a selection matches, page by page. */
export async function postAll(action, selection, fields = {}) {
  const total = { done: 0, refusals: [] };
  for (let cursor; cursor !== null; ) {
    const page = await post(`runs/${action}`, { runs: { ...selection, cursor }, ...fields });
    total.done += Object.keys(page.done).length;
    total.refusals.push(...Object.values(page.refused));
    cursor = page.nextCursor;
  }
  return total;
}

/** Saves a download as plain bytes, whatever its type, because a blob that was HTML would run as a page of ours. */
export async function download(path, name) {
  const bytes = new Blob([await (await send(path)).blob()], { type: "application/octet-stream" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(bytes), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Reads each event's data until `end`, reconnecting after any break. `EventSource` cannot send a token. */
export async function* events(path, signal) {
  for (let lastId = ""; !signal.aborted; await sleep(1000, signal)) {
    try {
      const response = await send(path, { signal, headers: lastId ? { "Last-Event-ID": lastId } : {} });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
        const frames = (rest + chunk.value).split("\n\n");
        rest = frames.pop();
        for (const frame of frames) {
          const fields = Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s)));
          lastId = fields.id ?? lastId;
          if (fields.event === "end") return;
          if (fields.data) yield JSON.parse(fields.data);
        }
      }
    } catch (error) {
      if (isLasting(error)) throw error;
    }
  }
}

export function isLasting(error) {
  return error.status >= 400 && error.status < 500 && error.status !== 429;
}

export function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    const finish = () => (clearTimeout(timer), signal.removeEventListener("abort", finish), resolve());
    const timer = setTimeout(finish, milliseconds);
    signal.addEventListener("abort", finish);
  });
}
