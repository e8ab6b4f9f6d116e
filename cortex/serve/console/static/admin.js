// Rolls back, pins and unpins versions. The admin key is kept only until the page is left.

import { $, h } from "./dom.js";
import { fetchJson } from "./server.js";

let adminKey = null;
let isBusy = false;

export const isAdmin = () => adminKey !== null;

function say(words, tone) {
  $("admin-outcome").className = tone;
  $("admin-outcome").textContent = words;
}

/** Returns the controls that change one model's versions. */
export function controls({ name, latest, pinned, versions, unused }) {
  if (!isAdmin() || !unused) return null;
  const numbers = [...versions.map(({ version }) => version), ...unused].sort((one, other) => other - one);
  const choice = h("select", { "aria-label": `Version of ${name} to pin` },
    numbers.map((version) => h("option", version === latest ? { selected: "" } : {}, version)));
  const button = (words, action) => {
    const node = h("button", { type: "button" }, words);
    // The second click of a double click would go back one more version.
    node.addEventListener("click", ({ detail }) => detail < 2 && change(name, action()));
    return node;
  };
  return h("div", { class: "row" },
    button("Roll back", () => "rollback"), choice, button("Pin", () => `pin/${choice.value}`), pinned && button("Unpin", () => "unpin"));
}

async function change(name, action) {
  if (isBusy) return;
  isBusy = true;
  say("Loading and checking the version…", "quiet");
  try {
    const { latest, pinned } = await fetchJson(`/admin/models/${encodeURIComponent(name)}/${action}`, {}, { adminKey, seconds: 300 });
    say(`Version ${latest} of ${name} serves${pinned ? ", and no newer one will until it is unpinned" : ""}.`, "good");
  } catch (error) {
    say(error.status ? error.message : "The server did not answer. See which version serves before you try again.", "bad");
  }
  isBusy = false;
  dispatchEvent(new Event("changed"));
}

$("admin").addEventListener("submit", async (event) => {
  event.preventDefault();
  const typed = $("admin-key").value.trim();
  try {
    await fetchJson("/admin/models", null, { adminKey: typed });
  } catch (error) {
    say(error.status ? error.message : "The server did not answer.", "bad");
    return;
  }
  adminKey = typed;
  $("admin-key").value = "";
  say("", "");
  dispatchEvent(new Event("changed"));
});
