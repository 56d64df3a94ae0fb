// Asking the query worker. Every failure becomes an ApiError whose message is a sentence for a user.

import { queryString } from "./dom.js";

const NO_ANSWER = "The server did not answer. Check that facedex is running, and try again.";

/** @type {Record<number, string>} */
const SENTENCES = {
  401: "The key is no longer accepted. Sign out, and enter it again.",
  429: "The server is busy. Try again in a moment.",
  500: "Something went wrong on the server. Its log has the cause.",
  503: "The server cannot give a true answer just now. Try again in a moment.",
};

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if there was no reply
   */
  constructor(message, status, code = "") {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** @typedef {{query?: Query, method?: string, photo?: Blob, change?: object, signal?: AbortSignal}} Options */

/**
 * @param {string} route
 * @param {Options} options
 */
async function request(route, { query = {}, method, photo, change, signal }) {
  const headers = new Headers(change ? { "Content-Type": "application/json" } : {});
  const key = sessionStorage.getItem("key");
  // A header takes bytes, and the worker compares a key's UTF-8.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  const sent = { method: method ?? (photo ? "POST" : change ? "PATCH" : "GET"), headers, signal };
  let reply;
  let body;
  try {
    reply = await fetch(`v1/${route}${queryString(query)}`, { ...sent, body: photo ?? JSON.stringify(change) });
    body = await reply.blob();
  } catch {
    signal?.throwIfAborted();
    throw new ApiError(NO_ANSWER, 0);
  }
  if (reply.ok) return { body, headers: reply.headers };
  const { error } = await new Response(body).json().catch(() => ({})); // a proxy's page is no JSON
  const message = error?.message.replace(/ (If it is someone else, a|A)dd force=true.*$/, "");
  throw new ApiError(SENTENCES[reply.status] ?? message ?? NO_ANSWER, reply.status, error?.code);
}

/**
 * @param {string} route
 * @param {Options} options
 * @returns {Promise<any>}
 */
export async function ask(route, options = {}) {
  const found = await new Response((await request(route, options)).body).json();
  options.signal?.throwIfAborted();
  return found;
}

/**
 * @param {string} route
 * @param {Options} options
 * @returns {Promise<Picture>}
 */
export async function picture(route, options) {
  const { body, headers } = await request(route, options);
  const [width, height] = (headers.get("X-Photo-Size") ?? "").split("x").map(Number);
  const bitmap = await createImageBitmap(body);
  options.signal?.throwIfAborted();
  return { bitmap, width, height };
}

/**
 * A route with a name or an id in its path.
 * @param {string} kind
 * @param {string} id
 */
export function routeOf(kind, id) {
  return `${kind}/${encodeURIComponent(id)}`;
}
