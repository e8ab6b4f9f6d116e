// Wires the page together: the key, and what is polled.

import { $, count, h, show } from "./dom.js";
import { showAsync, showJobs } from "./jobs.js";
import { showModels } from "./models.js";
import { readMetrics, showTraffic } from "./plots.js";
import { offer } from "./request.js";
import { ask, call, key, pause } from "./server.js";

let isLocked = false;

function health(text, tone) {
  $("health").className = `pill ${tone}`;
  show($("health"), text, String);
}

function lock() {
  $("refusal").textContent = key.get() ? "That key is wrong." : "";
  key.forget();
  isLocked = true;
  $("page").hidden = $("forget").hidden = $("openapi").hidden = true;
  $("lock").hidden = false;
  $("workers").textContent = "";
  health("locked", "warn");
  $("key").select();
  $("key").focus();
}

async function lookAtApi() {
  let api;
  try {
    api = await ask("/console/api");
  } catch (error) {
    if (error.status === 401) lock();
    else health(error.status ? error.message : "no answer", error.status ? "warn" : "bad");
    return;
  }
  const isOpening = $("page").hidden, wasLocked = !$("lock").hidden;
  document.title = `${api.name} · Cortex Serve`;
  show($("name"), api.name, (name) => h("bdi", {}, name));
  $("lock").hidden = true;
  $("page").hidden = $("openapi").hidden = false;
  $("forget").hidden = !key.get();
  $("key").value = "";
  offer(api);
  showModels(api);
  if (wasLocked) $("body").focus();
  if (isOpening) await Promise.all([lookAtTraffic(), showJobs()]);
  const problem = await ask("/readyz").then(() => null, (error) => error.message);
  health(problem ?? "ready", problem ? "warn" : "good");
}

async function lookAtTraffic() {
  const metrics = await readMetrics();
  showTraffic(metrics);
  if (!metrics) return;
  const workers = metrics.sum("cortex_workers");
  $("workers").textContent = workers ? `${count(workers)} worker${workers === 1 ? "" : "s"}` : "";
  showAsync(metrics);
}

/** Each has a loop of its own, so that the plots go on while the others wait in a full queue. */
async function every(seconds, look, isWanted) {
  for (;;) {
    await pause(seconds);
    if (!document.hidden && isWanted()) await look().catch(reportError);
  }
}

$("lock").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  isLocked = false;
  lookAtApi();
});
$("forget").addEventListener("click", () => {
  key.forget();
  location.reload();
});
$("openapi").addEventListener("click", async (event) => {
  if (!key.get()) return;
  event.preventDefault(); // a link carries no key
  const href = URL.createObjectURL(await (await call("/openapi.json")).blob());
  h("a", { href, download: "openapi.json" }).click();
  URL.revokeObjectURL(href);
});

lookAtApi();
every(2, lookAtApi, () => !isLocked);
every(1, lookAtTraffic, () => !$("page").hidden);
every(5, showJobs, () => !$("page").hidden);
