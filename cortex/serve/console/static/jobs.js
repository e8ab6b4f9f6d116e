// Shows jobs and their failed rows.

import { $, count, h, pill, show, table } from "./dom.js";
import { fetchJson } from "./server.js";

const TONES = { succeeded: "good", running: "quiet", enqueuing: "quiet", stopped: "warn", completed_with_failures: "warn" };

const cards = new Map();

export async function showJobs() {
  let jobs;
  try {
    jobs = await fetchJson("/console/jobs");
  } catch (error) {
    $("jobs-note").textContent = `Jobs cannot be listed just now: ${error.message}`;
    return;
  }
  $("jobs-note").textContent = jobs.length ? "" : "None yet. Score a file with: cortex job submit --input rows.csv --output scored";
  const ids = jobs.map((job) => job.job_id);
  for (const id of cards.keys()) if (!ids.includes(id)) cards.delete(id);
  for (const job of jobs) {
    if (!cards.has(job.job_id)) cards.set(job.job_id, card(job.job_id));
    const [summary, details] = cards.get(job.job_id).children;
    show(summary, job, outline);
    details.hidden = !job.rows?.failed;
    details.dataset.failed = job.rows?.failed ?? 0;
    if (details.open) failures(job.job_id, details);
  }
  show($("jobs"), ids, () => ids.map((id) => cards.get(id)));
}

export function showAsync(metrics) {
  const [done, failed] = ["succeeded", "failed"].map((name) =>
    metrics.sum("cortex_async_requests_total", ({ result }) => result === name));
  const waiting = metrics.sum("cortex_async_backlog");
  $("async").hidden = !(done + failed + waiting);
  $("async").textContent = `Async requests: ${count(done)} answered, ${count(failed)} failed, ${count(waiting)} in the queue.`;
}

function card(id) {
  const details = h("details", {}, h("summary", {}, "Failed rows"), h("div", { class: "stack" }));
  details.addEventListener("toggle", () => details.open && failures(id, details));
  return h("div", {}, h("div"), details);
}

function outline({ job_id, status, start_time, rows, error, drift }) {
  const state = status.replace("status_", "");
  const total = rows?.total == null ? "" : ` of ${count(rows.total)}`;
  return [
    h("div", { class: "row" }, h("code", {}, job_id), pill(state.replaceAll("_", " "), TONES[state] ?? "bad"),
      h("time", { class: "quiet", datetime: start_time }, new Date(start_time).toLocaleString())),
    rows && h("p", {}, `${count(rows.succeeded)}${total} rows succeeded, ${count(rows.failed)} failed`),
    drift && h("p", { class: drift.startsWith("drifted") ? "bad" : "quiet" }, `Drift: ${drift.replace(/^drifted: /, "")}`),
    error && h("p", { class: "bad" }, error),
  ];
}

async function failures(id, details) {
  const { failed, shown } = details.dataset;
  if (failed === shown) return;
  try {
    const rows = await fetchJson(`/console/jobs/${id}`);
    details.dataset.shown = failed;
    details.lastChild.replaceChildren(
      table(["Row", "Error"], rows.map(({ row, error }) => [String(row), error])),
      h("p", { class: "quiet" }, "For all, with their input: ", h("code", {}, `cortex job failures ${id}`)));
  } catch (error) {
    details.lastChild.replaceChildren(h("p", { class: "bad" }, error.message));
  }
}
