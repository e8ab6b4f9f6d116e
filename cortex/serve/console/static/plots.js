// Draws live plots from /metrics, which adds up all workers, and answers even when the queue is full.

import { $, bars, count, h, number, pill, show } from "./dom.js";
import { call } from "./server.js";

const WINDOW_SECONDS = 120;
const MAX_CLASSES = 10;
const LATENCY = "cortex_request_duration_seconds";
const LINE = /^(cortex_\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

// Each plot's title, and its series: a name, and the key in a point.
const PLOTS = [
  ["Requests a second", [["", "rate"]]],
  ["Latency, ms", [["mean", "mean"], ["p99 ≤", "p99"]]],
  ["Errors a second", [["5xx ≤", "serverErrors"], ["4xx ≤", "clientErrors"]]],
  ["Queue depth", [["", "queue"]]],
];

let last = null;
let points = [];

/** Fetches and parses an API's part of /metrics. Returns null if the server does not answer. */
export async function readMetrics(api) {
  const text = await call("/metrics", { signal: AbortSignal.timeout(5000) })
    .then((reply) => (reply.ok ? reply.text() : null))
    .catch(() => null);
  if (text === null) return null;
  const samples = text.split("\n").map((line) => LINE.exec(line)).filter(Boolean).map(sample);
  const all = (name) => samples.filter((each) => each.name === name && each.labels.api === api);
  const sum = (name, fits = () => true) =>
    all(name).filter((each) => fits(each.labels)).reduce((total, each) => total + each.value, 0);
  return { time: performance.now() / 1000, all, sum };
}

function sample([, name, written = "", value]) {
  const plain = (text) => text.replace(/\\(.)/gs, (_, letter) => (letter === "n" ? "\n" : letter));
  const labels = Object.fromEntries([...written.matchAll(LABEL)].map(([, key, text]) => [key, plain(text)]));
  return { name, labels, value: Number(value) };
}

/** Returns the rates and latencies between two readings, or nothing if the server has restarted. */
function between(before, now) {
  const increase = (name, fits) => now.sum(name, fits) - before.sum(name, fits);
  const each = (digit) => increase("cortex_requests_total", ({ code }) => code.startsWith(digit)) / (now.time - before.time);
  if (each("") < 0) return {};
  const answered = increase(`${LATENCY}_count`);
  const bound = now.all(`${LATENCY}_bucket`).map(({ labels }) => labels.le)
    .find((edge) => increase(`${LATENCY}_bucket`, ({ le }) => le === edge) >= 0.99 * answered);
  const latency = answered > 0 && { mean: (1000 * increase(`${LATENCY}_sum`)) / answered, p99: 1000 * Number(bound) };
  return { rate: each(""), serverErrors: each("5"), clientErrors: each("4"), ...latency };
}

export function showTraffic(metrics, hasTracker) {
  const time = performance.now() / 1000;
  const queue = metrics && metrics.sum("cortex_queue_depth") + metrics.sum("cortex_async_backlog");
  points.push({ time, queue, ...(metrics && last && between(last, metrics)) });
  points = points.filter((point) => point.time > time - WINDOW_SECONDS);
  last = metrics;
  $("plots").replaceChildren(...PLOTS.map(([title, series]) => plot(title, series, time)));
  if (!metrics) return;
  const failed = metrics.sum("cortex_requests_total", ({ code }) => code >= "400");
  $("totals").textContent = `${count(metrics.sum("cortex_requests_total"))} in all, ${count(failed)} failed`;
  const byStatus = metrics.all("cortex_requests_total").filter(({ value }) => value).map(({ labels, value }) => [labels.code, value]);
  const answered = metrics.sum(`${LATENCY}_count`);
  show($("statuses"), { byStatus: byStatus.sort(), ms: answered && (1000 * metrics.sum(`${LATENCY}_sum`)) / answered }, statuses);
  const classes = metrics.all("cortex_predictions_total").map(({ labels, value }) => [labels.class, value]);
  const tracked = metrics.sum("cortex_predicted_value_count");
  const mean = tracked ? metrics.sum("cortex_predicted_value_sum") / tracked : null;
  show($("classes"), { classes, mean, hasTracker }, predictions);
}

function statuses({ byStatus, ms }) {
  const tone = (code) => (code < "400" ? "good" : code < "500" ? "warn" : "bad");
  return [
    ...byStatus.map(([code, value]) => pill(`${code}: ${count(value)}`, tone(code))),
    ms > 0 && h("span", { class: "quiet" }, `${number(ms)} ms on average since the start`),
  ];
}

function plot(title, series, now) {
  const known = (key) => points.map((point) => point[key]).filter(Number.isFinite);
  const top = Math.max(0, ...series.flatMap(([, key]) => known(key)));
  const span = Math.max(now - points[0].time, 20);
  const style = (key, index) => `series-${index} series-${key}${known(key).some(Boolean) ? " raised" : ""}`;
  const paths = series.map(([, key], index) => {
    const steps = points.map((point, at) => {
      if (!Number.isFinite(point[key])) return "";
      const place = `${100 - (100 * (now - point.time)) / span} ${95 - (88 * point[key]) / (top || 1)}`;
      return Number.isFinite(points[at - 1]?.[key]) ? `L${place}` : `M${place}h0`;
    });
    return h("path", { class: style(key, index), d: steps.join("") });
  });
  const latest = series.map(([name, key], index) => {
    // A burst is over in a second, so errors show their peak, and latency its last value.
    const value = key.endsWith("Errors") ? Math.max(...known(key)) : key === "mean" || key === "p99" ? known(key).at(-1) : points.at(-1)[key];
    return h("b", { class: style(key, index) }, ` ${name} ${Number.isFinite(value) ? number(value) : "–"}`);
  });
  return h("figure", {},
    h("figcaption", {}, title, h("span", {}, latest)),
    h("svg", { viewBox: "0 0 101 100", preserveAspectRatio: "none", "aria-hidden": true }, paths),
    h("small", {}, h("span", {}, `last ${Math.round(span)} s`), h("span", {}, `peak ${number(top)}`)));
}

function predictions({ classes, mean, hasTracker }) {
  if (mean !== null) return h("p", {}, `Mean predicted value: ${number(mean)}`);
  if (!classes.length) return h("p", { class: "quiet" }, hasTracker ? "No prediction has been tracked yet." : "To count the predictions, add a tracker to cortex.yaml.");
  const total = classes.reduce((sum, [, value]) => sum + value, 0);
  const rows = [...classes].sort((one, other) => other[1] - one[1]);
  const rest = rows.splice(MAX_CLASSES);
  if (rest.length) rows.push([`${rest.length} more`, rest.reduce((sum, [, value]) => sum + value, 0)]);
  const words = (value) => `${count(value)} (${number((100 * value) / total)}%)`;
  return h("div", { class: "stack" }, h("h3", {}, "Predicted classes"),
    bars(rows.map(([name, value]) => [name, value, words(value)])));
}
