// Shows the models, with their versions, signatures and rollouts.

import { controls, isAdmin } from "./admin.js";
import { $, count, h, number, pill, show, table } from "./dom.js";

const OPEN_ROWS = 8; // a longer signature starts folded
const TONES = {
  serving: "good", promoted: "good", failed: "bad", rejected: "bad", unavailable: "bad",
};

const cards = new Map();

export function showModels(api) {
  const own = api.signature && { name: "The predictor", versions: [], signature: api.signature };
  const models = [own, ...api.models].filter(Boolean);
  for (const name of cards.keys()) if (!models.some((each) => each.name === name)) cards.delete(name);
  for (const model of models) {
    if (!cards.has(model.name)) cards.set(model.name, h("div", { class: "stack" }, h("div"), h("div"), h("div"), h("div")));
    const [top, buttons, middle, bottom] = cards.get(model.name).children;
    show(top, [model.name, model.versions, model.labels, model.error, model.pinned, model.rollout?.reason], () => versions(model));
    show(buttons, [isAdmin(), model.latest, model.pinned, model.unused, model.versions.map(({ version }) => version)], () => controls(model));
    show(middle, model.rollout ?? null, rollout);
    show(bottom, model.signature, signature);
  }
  $("admin").hidden = isAdmin() || !api.models.some(({ versions, unused }) => unused && versions.length + unused.length > 1);
  const more = api.model_count - api.models.length;
  const note = more ? `${count(more)} more are in /models.` : models.length ? "" : "The predictor has no model that the server manages.";
  show($("models"), [models.map((each) => each.name), note], () =>
    [...models.map((each) => cards.get(each.name)), h("p", { class: "quiet" }, note)]);
}

function versions(model) {
  const labels = (version) => Object.entries(model.labels ?? {}).filter(([, of]) => of === version).map(([name]) => name);
  const title = ({ version, state }) =>
    [version ? `version ${version}: ${state}` : state, ...(version === model.pinned ? ["pinned"] : []), ...labels(version)].join(", ");
  const isPast = ({ version, state }) => state !== "serving" && Number(version) < Number(model.latest ?? 0); // A later one serves.
  const isShownByRollout = ({ error }) => model.rollout?.reason && error.includes(model.rollout.reason);
  const reason = ({ version, error }) => (!version || error.startsWith(`version ${version} `) ? error : `version ${version}: ${error}`);
  const failed = model.versions.filter((each) => each.error && !isShownByRollout(each));
  return h("div", { class: "stack" },
    h("div", { class: "row" }, h("h3", {}, h("bdi", {}, model.name)),
      model.versions.map((each) => pill(title(each), isPast(each) ? "quiet" : TONES[each.state]))),
    model.error && h("p", { class: "bad" }, model.error),
    failed.map((each) => h("p", { class: isPast(each) ? "quiet" : "bad" }, reason(each))),
    model.pinned && h("p", { class: "warn" }, `No version after ${model.pinned} becomes the latest until it is unpinned.`));
}

function rollout(trial) {
  if (!trial) return null;
  const side = (name, { requests, errors, latency_ms }) =>
    [name, count(requests), count(errors), latency_ms == null ? "–" : number(latency_ms)];
  const agreed = trial.agreement == null ? null : Math.floor(10_000 * trial.agreement + 1e-9) / 100;
  return h("div", { class: "stack verdict" },
    h("div", { class: "row" }, `Version ${trial.version}, as a ${trial.mode} of version ${trial.against}`, pill(trial.state, TONES[trial.state])),
    h("p", {}, trial.reason ?? needs(trial)),
    agreed !== null && h("p", { class: "quiet" }, `They agreed on ${agreed}% of ${count(trial.compared)} requests.`),
    table(["Version", "Requests", "Errors", "Mean, ms"], [side(trial.version, trial.candidate), side(trial.against, trial.current)]));
}

function needs({ needs: { requests, agreement }, candidate }) {
  if (requests === null) return "It waits for the administrator to promote or reject it.";
  return `It needs ${count(requests)} requests, with ${number(100 * agreement)}% agreement, and has had ${count(candidate.requests)}.`;
}

function signature(sides) {
  if (!sides) return null;
  const rows = [["in", sides.inputs], ["out", sides.outputs]].flatMap(([side, fields]) =>
    Object.entries(fields).map(([name, { type, shape, optional }]) => [
      side,
      h("code", {}, name),
      type + (optional ? ", optional" : ""),
      shape.length ? `[${shape.map((size) => size ?? "any").join(", ")}]` : "",
    ]));
  return h("details", rows.length > OPEN_ROWS ? {} : { open: "" },
    h("summary", {}, "Signature"), table(["Side", "Name", "Type", "Shape"], rows));
}
