// Starts the page: asks for the API key if one is needed, and polls the server.

import { $, count, download, h, show } from "./dom.js";
import { showDrift } from "./drift.js";
import { showAsync, showJobs } from "./jobs.js";
import { showModels } from "./models.js";
import { readMetrics, showTraffic } from "./plots.js";
import { updateEditor } from "./request.js";
import { fetchJson, call, chosenApi, key, pause, root } from "./server.js";

let isLocked = false;
let apiName, hasTracker;

function showHealth(text, tone) {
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
  showHealth("locked", "warn");
  $("key").select();
  $("key").focus();
}

async function refreshApi() {
  let api;
  try {
    api = await fetchJson("/console/api");
  } catch (error) {
    if (error.status === 401) lock();
    else showHealth(error.status ? error.message : "no answer", error.status ? "warn" : "bad");
    return;
  }
  if (api.apis.length && !chosenApi) {
    location.replace(`${api.has_prefix ? "../" : ""}console?api=${api.name}`);
    return;
  }
  apiName = api.name;
  hasTracker = api.has_tracker;
  show($("apis"), api.apis, (names) => names.map((name) =>
    h("a", { href: `console?api=${name}`, ...(name === api.name && { "aria-current": "page" }) }, name)));
  $("openapi").href = `${root}/openapi.json`;
  const isOpening = $("page").hidden, wasLocked = !$("lock").hidden;
  document.title = `${api.name} · Cortex Serve`;
  show($("name"), api.name, (name) => h("bdi", {}, name));
  $("lock").hidden = true;
  $("page").hidden = $("openapi").hidden = false;
  $("forget").hidden = !key.get();
  $("key").value = "";
  updateEditor(api);
  showModels(api);
  if (wasLocked) $("body").focus();
  if (isOpening) await Promise.all([refreshTraffic(), showDrift(), showJobs()]);
  const problem = await fetchJson("/readyz").then(() => null, (error) => error.message);
  showHealth(problem ?? "ready", problem ? "warn" : "good");
}

async function refreshTraffic() {
  const metrics = await readMetrics(apiName);
  showTraffic(metrics, hasTracker);
  if (!metrics) return;
  const workers = metrics.sum("cortex_workers");
  $("workers").textContent = workers ? `${count(workers)} worker${workers === 1 ? "" : "s"}` : "";
  showAsync(metrics);
}

/** Calls `refresh` periodically. Each has its own loop, so the plots go on while others wait in a full queue. */
async function every(seconds, refresh, isWanted) {
  for (;;) {
    await pause(seconds);
    if (!document.hidden && isWanted()) await refresh().catch(reportError);
  }
}

$("lock").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  isLocked = false;
  refreshApi();
});
$("forget").addEventListener("click", () => {
  key.forget();
  location.reload();
});
$("openapi").addEventListener("click", async (event) => {
  if (!key.get()) return;
  event.preventDefault(); // a link carries no key
  download(await (await call("/openapi.json")).blob(), "openapi.json");
});
addEventListener("changed", refreshApi);

refreshApi();
every(2, refreshApi, () => !isLocked);
every(1, refreshTraffic, () => !$("page").hidden);
every(2, showDrift, () => !$("page").hidden);
every(5, showJobs, () => !$("page").hidden);
