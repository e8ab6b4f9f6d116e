// Builds elements. Whatever the server says goes in as text, and never as markup.

export const $ = (id) => document.getElementById(id);

export function h(tag, attributes = {}, ...children) {
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const drawn = new WeakMap();

/** Redraws a node only if its data has changed, so that focus and a selection survive a poll. */
export function show(node, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(node) === key) return;
  drawn.set(node, key);
  node.replaceChildren(...[draw(data)].flat().filter(Boolean));
}

export const pill = (text, tone) => h("span", { class: `pill ${tone ?? "warn"}` }, text);

export const table = (heads, rows) =>
  h("div", { class: "scrolls", tabindex: 0 }, h("table", {},
    h("thead", {}, h("tr", {}, heads.map((head) => h("th", { scope: "col" }, head)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))))));

/** Returns a bar chart. Each row is a name, an amount, and a label for that amount. */
export function bars(rows) {
  const most = Math.max(...rows.map(([, amount]) => amount)) || 1;
  return h("div", { class: "bars" }, rows.flatMap(([name, amount, words]) => {
    const bar = h("span", { class: "bar" });
    bar.style.width = `${(100 * amount) / most}%`;
    return [h("bdi", {}, name), bar, h("span", { class: "amount" }, words)];
  }));
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export const count = (value) => value.toLocaleString("en");

export const number = (value) =>
  value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
