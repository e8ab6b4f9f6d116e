// Shows each column's recent values, laid over those of the reference.

import { $, count, h, number, pill, show } from "./dom.js";
import { fetchJson } from "./server.js";

const MAX_COLUMNS = 24; // of a model; those that have drifted come first
const TONES = { ok: "good", drifted: "bad", "no reference": "quiet", "too few requests": "quiet" };

export async function showDrift() {
  const found = await fetchJson("/drift").catch(() => null);
  if (found) show($("drift"), found.models ? Object.values(found.models) : [found], (reports) => reports.map((each) => report(each, reports.length > 1)));
}

function report({ model, status, message, rows, features, prediction, not_sent, measure }, isNamed) {
  const columns = [...Object.entries(features), ...(prediction ? [["the prediction", prediction]] : [])];
  columns.sort(([, one], [, other]) => other.drifted - one.drifted);
  const more = columns.splice(MAX_COLUMNS).length;
  return h("div", { class: "stack" },
    h("div", { class: "row" }, isNamed && h("h3", {}, h("bdi", {}, model)), pill(status, TONES[status]),
      h("span", { class: "wide" }, message.replace(/^(drifted|too few requests): /, ""))),
    h("div", { class: "histograms" }, columns.map(histograms)),
    columns.length > 0 && h("p", { class: "quiet" }, h("i", { class: "reference" }), " reference ", h("i", { class: "recent" }),
      ` the last ${count(rows)} rows. Each score is a ${measure}.`, more > 0 && ` ${count(more)} more columns are in /drift.`),
    not_sent.length > 0 && h("p", { class: "quiet" }, `No request has had: ${not_sent.slice(0, MAX_COLUMNS).join(", ")}`));
}

const percent = (share) => `${number(100 * share)}%`;

function histograms([name, { score, drifted, histogram, missing, unseen }]) {
  const top = Math.max(...histogram.flatMap(({ reference, recent }) => [reference, recent])) || 1;
  const bar = (kind, share) => {
    const node = h("i", { class: kind });
    node.style.height = `${(100 * share) / top}%`;
    return node;
  };
  const words = ({ label, reference, recent }) => `${label}: ${percent(recent)} now, ${percent(reference)} in the reference`;
  const notes = [
    missing.recent + missing.reference > 0 && `${percent(missing.recent)} missing, ${percent(missing.reference)} in the reference`,
    unseen > 0 && `${percent(unseen)} never seen`,
  ];
  return h("figure", { class: drifted ? "drifted" : "" },
    h("figcaption", {}, h("bdi", {}, name), h("b", { class: drifted ? "bad" : "quiet" }, `${drifted ? "drifted, " : ""}${score?.toFixed(2) ?? "–"}`)),
    h("div", { class: "overlay", role: "img", "aria-label": histogram.map(words).join("; ") },
      histogram.map((bin) => h("span", { title: words(bin) }, bar("reference", bin.reference), bar("recent", bin.recent)))),
    h("small", {}, h("bdi", {}, histogram[0].label), histogram.length > 1 && h("bdi", {}, histogram.at(-1).label)),
    notes.filter(Boolean).map((note) => h("small", {}, note)));
}
