// Runs the request editor: sends its request, and shows code snippets that send the same.

import { $, download, h, show } from "./dom.js";
import { showJobs } from "./jobs.js";
import { indented, showFailure, showReply, showWaiting } from "./reply.js";
import { fetchJson, call, key, pause, root } from "./server.js";

const MAX_IN_SNIPPET = 32_000; // characters

let api = null;
let shownExample = ""; // the example that was last put in the editor
let sending = null;
let streams = false; // whether the last reply that succeeded was a stream
let snippets = {}, tab = "curl", snippetRequests = 0, typingTimer;

/** Updates the editor for the API's latest state, and keeps what the user has typed or chosen. */
export function updateEditor(latest) {
  const before = JSON.stringify(draft());
  api = latest;
  options($("model"), api.can_choose && !api.has_single_model ? [...(api.has_predictor ? [""] : []), ...api.models.map(({ name }) => name)] : [], "the predictor's choice");
  const model = api.models.find(({ name }) => api.has_single_model || name === $("model").value);
  const versions = (model?.versions ?? []).filter(({ state }) => state === "serving");
  options($("version"), api.can_choose && versions.length > 1 ? ["", ...versions.map(({ version }) => version)] : [], "latest");
  const example = indented(model?.example ?? api.example ?? "");
  if ($("body").value === shownExample && example !== shownExample) $("body").value = example;
  shownExample = example;
  $("reset").hidden = !example;
  $("timed").parentNode.hidden = !api.can_time;
  $("hint").textContent = api.takes_image ? "It takes an image: choose a file, or send this one in base64."
    : example ? "" : "There is no example. The first request in examples.jsonl would appear here.";
  if (!snippets.curl || JSON.stringify(draft()) !== before) writeSnippets();
}

function options(select, values, blank) {
  const chosen = select.value;
  show(select, values, () => values.map((value) => h("option", { value }, value || blank)));
  if (values.includes(chosen) && select.value !== chosen) select.value = chosen;
  select.parentNode.hidden = !values.length;
}

function draft() {
  const [file] = $("file").files;
  const type = /\.npy$/i.test(file?.name) ? "application/x-npy" : file?.type || "application/octet-stream";
  return {
    url: root,
    needs_key: Boolean(key.get()),
    body: $("body").value,
    file: file && { name: file.name, type, field: $("field").value.trim() || null },
    model: $("model").value,
    version: $("version").value,
    streams,
  };
}

async function send() {
  sending?.abort();
  const { signal } = (sending = new AbortController());
  const { body, file, model, version } = draft();
  const debug = api.can_time && $("timed").checked ? "true" : "";
  const query = new URLSearchParams(Object.entries({ model, version, debug }).filter(([, value]) => value));
  const sent = { method: "POST", signal, headers: { Prefer: "stream-error=last" }, body: file ? $("file").files[0] : body };
  if (file?.field) {
    sent.body = new FormData();
    sent.body.append(file.field, new Blob([$("file").files[0]], { type: file.type }), file.name);
  } else sent.headers["Content-Type"] = file?.type ?? "application/json";
  const began = performance.now();
  showWaiting();
  $("stop").hidden = false;
  try {
    let reply = await call(`/predict?${query}`, sent);
    if (reply.ok && streams === reply.headers.has("content-length")) {
      streams = !streams;
      writeSnippets();
    }
    let text = await showReply(reply, began);
    const id = api.kind === "async" && reply.ok && JSON.parse(text).id;
    while (id && reply.ok && !/^\{"id":"\w+","status":"(completed|failed)"/.test(text)) {
      await pause(0.5);
      text = await showReply((reply = await call(`/predict/${id}`, { signal })), began);
    }
    if (api.kind !== "realtime") showJobs();
  } catch {
    if (sending.signal === signal) showFailure(signal.aborted ? "stopped" : "the connection failed, or was cut");
  }
  if (sending.signal !== signal) return;
  if (document.activeElement === $("stop")) $("send").focus();
  $("stop").hidden = true;
}

async function writeSnippets() {
  const requestNumber = ++snippetRequests, request = draft();
  if (request.body.length > MAX_IN_SNIPPET) request.file ??= { name: "request.json", type: "application/json", is_editors: true };
  if (request.file) request.body = "";
  const written = await fetchJson("/console/snippets", request).catch(() => ({}));
  if (requestNumber !== snippetRequests) return;
  $("save").hidden = !request.file?.is_editors;
  snippets = written;
  showSnippet();
}

function showSnippet() {
  const names = Object.keys(snippets);
  if (names.length && !names.includes(tab)) [tab] = names;
  show($("tabs"), names, () => names.map((name, at) =>
    h("button", { type: "button", role: "tab", id: `tab-${at}`, "aria-controls": "snippet" }, name)));
  for (const button of $("tabs").children) {
    const isChosen = button.textContent === tab;
    button.setAttribute("aria-selected", isChosen);
    button.tabIndex = isChosen ? 0 : -1;
    if (isChosen) $("snippet").setAttribute("aria-labelledby", button.id);
  }
  $("snippet").textContent = snippets[tab] ?? "The server writes these, and does not answer just now.";
  $("copy").disabled = !names.length;
  $("copied").textContent = "";
}

function choose(button) {
  tab = button.textContent;
  showSnippet();
  button.focus();
}

function fileChanged() {
  const hasFile = $("file").files.length > 0;
  $("body").disabled = hasFile;
  $("clear").hidden = $("field").parentNode.hidden = !hasFile;
  writeSnippets();
}

async function copy() {
  getSelection().selectAllChildren($("snippet"));
  // Only HTTPS and localhost have `navigator.clipboard`.
  const isCopied = await navigator.clipboard?.writeText(snippets[tab]).then(() => true, () => false);
  $("copied").textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected: press Ctrl+C";
}

// A quick reply may come between the two clicks of a double click.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("request").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("request").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (!event.repeat) send();
});
$("request").addEventListener("input", () => {
  updateEditor(api);
  clearTimeout(typingTimer);
  typingTimer = setTimeout(writeSnippets, 200);
});
$("file").addEventListener("change", fileChanged);
$("clear").addEventListener("click", () => {
  $("file").value = "";
  fileChanged();
  $("file").focus();
});
$("reset").addEventListener("click", () => {
  $("body").value = shownExample;
  $("file").value = "";
  fileChanged();
});
$("stop").addEventListener("click", () => sending.abort());
$("copy").addEventListener("click", copy);
$("save").addEventListener("click", () => download(new Blob([$("body").value]), "request.json"));
$("tabs").addEventListener("click", ({ target }) => target.role === "tab" && choose(target));
$("tabs").addEventListener("keydown", (event) => {
  const all = [...$("tabs").children], at = all.indexOf(event.target);
  const next = { ArrowRight: (at + 1) % all.length, ArrowLeft: at - 1, Home: 0, End: -1 }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  choose(all.at(next));
});
