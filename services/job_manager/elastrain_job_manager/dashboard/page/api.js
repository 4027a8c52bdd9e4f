// Calls to the job manager, and the token that they carry.
// The token is not a cookie: browsers send those to every port of a host, where users' own servers can listen.

import { element, h } from "./dom.js";

const KEY = "elastrain-token";
const TIMEOUT_MS = 30_000;
let clockOffset = 0;

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

export const token = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function keepToken(value, afterThisTab) {
  forgetToken();
  (afterThisTab ? localStorage : sessionStorage).setItem(KEY, value);
}

export function forgetToken() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY);
}

/** The job manager's time, in milliseconds. */
export const now = () => Date.now() + clockOffset;

export async function call(method, request = {}, bearer = token()) {
  const response = await post(method, request, bearer);
  return response.json().catch(unreachable);
}

/** Every item of a paged list. */
export async function list(method, field, request = {}) {
  const items = [];
  let pageToken = "";
  do {
    const page = await call(method, { ...request, pageToken, pageSize: 1000 });
    items.push(...page[field]);
    pageToken = page.nextPageToken;
  } while (pageToken);
  return items;
}

export async function* stream(method, request) {
  const reader = (await post(method, request, token())).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (;;) {
      const { done, value } = await reader.read().catch(unreachable);
      if (done) return;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const reply of lines.map((line) => JSON.parse(line))) {
        if (reply.error) throw new ApiError(reply.error);
        yield reply;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Only from a form does a browser write a large file straight to disk. */
export async function download(file) {
  const fields = new URLSearchParams({ ...file, token: token() });
  // The reply to a form that is refused would replace the page, so the same request is tried here first.
  await (await send("download", { body: fields }, token())).body.cancel();
  const form = element("form", { method: "post", action: "download", hidden: true },
    [...fields].map(([name, value]) => h("input", { type: "hidden", name, value })));
  document.body.append(form);
  form.submit();
  form.remove();
}

function post(method, request, bearer) {
  const headers = { Authorization: `Bearer ${bearer ?? ""}`, "Content-Type": "application/json" };
  return send(`api/${method}`, { headers, body: JSON.stringify(request) }, bearer);
}

async function send(path, content, bearer) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(path, { method: "POST", signal, ...content }).catch(unreachable);
  const offset = Date.parse(response.headers.get("Date")) - Date.now();
  clockOffset = Math.abs(offset) > 2000 ? offset : 0; // the header has only whole seconds
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (error?.code === "UNAUTHENTICATED" && bearer && bearer === token()) {
    dispatchEvent(new CustomEvent("refused", { detail: error.message }));
  }
  throw new ApiError(error ?? { code: "UNKNOWN", message: `The server answered ${response.status}.` });
}

function unreachable() {
  throw new ApiError({ code: "UNAVAILABLE", message: "The job manager does not answer." });
}
