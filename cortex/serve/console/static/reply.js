// Shows a reply as it comes, and where its time went.

import { $, bars, count, h, number, pill } from "./dom.js";

const MAX_SHOWN = 100_000; // characters
const MAX_KEPT = 64 * 1024 ** 2; // bytes
const TOKEN = /"(?:[^"\\]|\\.)*"|[[\]{},:]|[^\s[\]{},:"]+/gs;
const TEXT = /^text\/|json|xml/;
const STREAM_ERROR = /\n\x1e(\{.*\})$/; // how the server ends a failed stream, under `Prefer: stream-error=last`

let blobUrl = null;

/** Indents JSON without parsing it, which would round its large numbers. */
export function indented(text) {
  const tokens = text.match(TOKEN) ?? [];
  const open = []; // for each bracket, whether its items have a line each
  const line = () => `\n${"  ".repeat(open.length)}`;
  return tokens.map((token, at) => {
    const next = tokens[at + 1];
    if (token === "{" || token === "[") {
      open.push(token === "{" ? next !== "}" : next === "{" || next === "[");
      return token + (open.at(-1) ? line() : "");
    }
    if (token === "}" || token === "]") return (open.pop() ? line() : "") + token;
    if (token === ",") return open.at(-1) ? `,${line()}` : ", ";
    return token === ":" ? ": " : token;
  }).join("");
}

export function showWaiting() {
  $("outcome").replaceChildren("Waiting…");
  $("reply").hidden = true;
  for (const id of ["error", "reply", "stages"]) $(id).replaceChildren();
}

export const showFailure = (words) => $("outcome").replaceChildren(pill(words, "bad"));

function follow(text) {
  const box = $("reply"), isAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 8;
  box.textContent = text;
  if (isAtEnd) box.scrollTop = box.scrollHeight; // unless the reader has scrolled back
}

function messageIn(json) {
  try {
    const { error } = JSON.parse(json);
    return typeof error === "string" ? error : null;
  } catch {
    return null;
  }
}

/** Shows a reply as it arrives, and returns its text. Throws if it is cut short. */
export async function showReply(reply, began) {
  const type = reply.headers.get("content-type") ?? "", isStream = !reply.headers.has("content-length");
  const decoder = new TextDecoder(), parts = [];
  let text = "", tail = "", size = 0, isText = !type || TEXT.test(type);
  $("reply").hidden = false;
  if (isStream) $("outcome").replaceChildren(pill(String(reply.status), "quiet"), " streaming…");
  for (const reader = reply.body?.getReader(); reader; ) {
    const { done, value } = await reader.read();
    if (done) break;
    if ((size += value.length) <= MAX_KEPT) parts.push(value);
    const piece = decoder.decode(value, { stream: true });
    tail = (tail + piece).slice(-MAX_SHOWN);
    isText &&= Boolean(type) || !/[\0\ufffd]/.test(piece);
    if (isText && text.length <= MAX_SHOWN) text += piece;
    if (isStream) follow(isText ? tail : `${count(size)} bytes so far`);
  }
  const elapsed = performance.now() - began, streamError = isStream && messageIn(STREAM_ERROR.exec(tail)?.[1]);
  if (streamError) text = text.replace(STREAM_ERROR, "");
  if (isText && text.length <= MAX_SHOWN) $("reply").textContent = /[/+]json($|;)/.test(type) ? indented(text) : text;
  else $("reply").replaceChildren(...saved(parts, type, size), isText ? text.slice(0, MAX_SHOWN) : "");
  const message = reply.ok ? null : messageIn(text), isGood = reply.ok && !streamError;
  $("error").textContent = streamError ? `The stream broke off: ${streamError}` : message ?? "";
  $("reply").hidden = message !== null && Object.keys(JSON.parse(text)).length === 1; // It has nothing more to say.
  const version = reply.headers.get("x-model-version"), id = reply.headers.get("x-request-id");
  const facts = [`${number(elapsed)} ms there and back`, version && `version ${version}`, id && !isGood && `request ${id}`];
  $("outcome").replaceChildren(pill(streamError ? "failed" : String(reply.status), isGood ? "good" : "bad"), ` ${facts.filter(Boolean).join(" · ")}`);
  showStages(reply.headers.get("server-timing") ?? "");
  return text;
}

function saved(parts, type, size) {
  if (size > MAX_KEPT) return [`${count(size)} bytes are too many for this page.\n`];
  URL.revokeObjectURL(blobUrl);
  // Only as an image, so that no reply can become a page of this origin.
  const isImage = /^image\/(png|jpeg|gif|webp|avif)$/.test(type);
  blobUrl = URL.createObjectURL(new Blob(parts, { type: isImage ? type : "application/octet-stream" }));
  const link = h("a", { href: blobUrl, download: "reply" }, `Save all ${count(size)} bytes`);
  return [link, "\n", ...(isImage ? [h("img", { src: blobUrl, alt: "The reply" })] : [])];
}

function showStages(header) {
  const ms = Object.fromEntries([...header.matchAll(/([\w.-]+);dur=([\d.]+)/g)].map(([, name, value]) => [name, Number(value)]));
  if (!("predict" in ms)) return;
  const stages = { decode: ms.decode, queue: ms.queue, predictor: Math.max(ms.predict - ms.model, 0), model: ms.model, encode: ms.encode };
  const calls = Object.entries(ms).filter(([name]) => name.startsWith("call.")).map(([name, value]) => [name.replace(".", " to "), value]);
  $("stages").replaceChildren(bars([...Object.entries(stages), ...calls].map(([name, value]) => [name, value, `${value.toFixed(3)} ms`])));
}
