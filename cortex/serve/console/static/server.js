// Calls the server that the page came from, with the key if there is one.

export const root = location.origin + location.pathname.replace(/\/console$/, "");

const SLOT = `cortex key ${root}`;

export const key = {
  get: () => sessionStorage.getItem(SLOT),
  set: (value) => sessionStorage.setItem(SLOT, value),
  forget: () => sessionStorage.removeItem(SLOT),
};

export function call(path, options = {}) {
  const headers = { ...options.headers };
  // A header holds bytes, and a key may hold any letter.
  if (key.get()) headers["X-API-Key"] = String.fromCharCode(...new TextEncoder().encode(key.get()));
  return fetch(root + path, { cache: "no-store", ...options, headers });
}

/** Throws an error that has the `status`, if there was an answer. */
export async function ask(path, body) {
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const reply = await call(path, { ...sent, signal: AbortSignal.timeout(30_000) });
  if (reply.ok) return reply.json();
  const said = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(said.error ?? `status ${reply.status}`), { status: reply.status });
}

export const pause = (seconds) => new Promise((wake) => setTimeout(wake, 1000 * seconds));
