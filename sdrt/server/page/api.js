// Calling the server. An error has the reply's `status`, which is 0 if there was no reply.
import { byId, keep, kept } from "./common.js";

let key = kept("key") ?? "";

export function setKey(given) {
  key = given;
  keep("key", key);
}

const failure = (status, message) => Object.assign(new Error(message), { status });
const unreachable = () => failure(0, "The server does not answer. Check that it is running.");

// JavaScript's numbers would round a large seed, so here seeds are text.
const parse = (text) => JSON.parse(text.replace(/("(?:variation_)?seed": )(-?\d+)(?=[,}])/g, '$1"$2"'));
const stringify = (body) => JSON.stringify(body).replace(/("(?:variation_)?seed":)"(-?)0*(\d+)"/g, "$1$2$3");

async function send(route, body) {
  // Basic can carry any letters, and Bearer cannot.
  const password = btoa(String.fromCharCode(...new TextEncoder().encode(`:${key}`)));
  const headers = key ? { Authorization: `Basic ${password}` } : {};
  const sent = body && { method: "POST", body: stringify(body) };
  const response = await fetch(`sdrt/v1/${route}`, { headers, ...sent }).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  if (response.status === 401) {
    byId("sign-in").hidden = false;
    byId("key").focus();
    throw failure(401, key ? "That is not this server's API key. Type it again." : "Type this server's API key to sign in.");
  }
  const content = await response.json().catch(() => ({})); // a proxy's own page is no JSON
  throw failure(response.status, content.detail ?? `The server answered ${response.status}. Try again.`);
}

const orUnreachable = (reading) => reading.catch(() => Promise.reject(unreachable()));

export const api = async (route, body) => parse(await orUnreachable((await send(route, body)).text()));
export const download = async (route) => orUnreachable((await send(route)).blob());

// Yields the data of server-sent events. The browser's EventSource cannot send a key.
export async function* events(route) {
  const reader = (await send(route)).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await orUnreachable(reader.read());
    if (done) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield parse(line.slice(6));
  }
}
