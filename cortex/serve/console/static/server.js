// Calls the server that the page came from, with the key if there is one.

const server = location.origin + location.pathname.replace(/\/console$/, "");

/** The API that the page shows, if the server has several. All of its routes are below its name. */
export const chosenApi = new URLSearchParams(location.search).get("api")?.match(/^[a-z0-9][\w.-]*$/i)?.[0];
export const root = chosenApi ? `${server}/${chosenApi}` : server;

const STORAGE_KEY = `cortex key ${server}`;

export const key = {
  get: () => sessionStorage.getItem(STORAGE_KEY),
  set: (value) => sessionStorage.setItem(STORAGE_KEY, value),
  forget: () => sessionStorage.removeItem(STORAGE_KEY),
};

const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text)); // A key may hold any letter.

export function call(path, options = {}) {
  const headers = { ...(key.get() && { "X-API-Key": asBytes(key.get()) }), ...options.headers };
  return fetch(root + path, { cache: "no-store", ...options, headers });
}

/** Returns a route's JSON. A failure throws an error, which has the `status` if the server answered. */
export async function fetchJson(path, body, { adminKey, seconds = 30 } = {}) {
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const headers = adminKey && { "X-API-Key": asBytes(adminKey) };
  const reply = await call(path, { ...sent, headers, signal: AbortSignal.timeout(1000 * seconds) });
  if (reply.ok) return reply.json();
  const failure = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(failure.error ?? `status ${reply.status}`), { status: reply.status });
}

export const pause = (seconds) => new Promise((wake) => setTimeout(wake, 1000 * seconds));
