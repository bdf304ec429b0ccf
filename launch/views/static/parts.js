"use strict";
// Elements, numbers and the address. Text reaches the page only as text nodes.

function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (value != null && value !== false) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

// Replaces the children only if they differ, so that a refresh keeps focus, selection and what is open.
function fill(node, ...children) {
  const fresh = el("div", {}, children);
  if (node.drawn === fresh.innerHTML) return;
  node.drawn = fresh.innerHTML;
  node.replaceChildren(...fresh.childNodes);
}

const [USUAL_DIGITS, ALL_DIGITS] = [4, 17];
const known = (form) => (value) => (typeof value === "number" ? form(value) : "–");
const show = {
  whole: known((value) => Math.round(value).toLocaleString("en")),
  short: known((value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 })),
  loss: known((value) => (value < 1e5 ? value.toFixed(3) : value.toExponential(2))),
  share: known((value) => `${Math.floor(100 * value)}%`),
  time: known((seconds) => {
    const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 1.5 * size) ?? ["s", 1];
    return `${(seconds / size).toFixed(size > 60 ? 1 : 0)} ${unit}`;
  }),
  rate: known((value) => String(Number(value.toPrecision(3)))),
  date: (seconds) => (seconds ? new Date(1000 * seconds).toLocaleString("en", { dateStyle: "medium", timeStyle: "short", hour12: false }) : "–"),
  setting: (value, digits = USUAL_DIGITS) => typeof value === "string" ? value
    : JSON.stringify(value ?? null, (_, part) => typeof part === "number" && !Number.isInteger(part) ? Number(part.toPrecision(digits)) : part),
};

// Those settings as text, with the fewest digits that keep the different ones apart.
function distinctly(values) {
  const kinds = (digits) => new Set(values.map((value) => show.setting(value, digits))).size;
  let digits = USUAL_DIGITS;
  while (kinds(digits) < kinds(ALL_DIGITS)) digits++;
  return values.map((value) => show.setting(value, digits));
}

// Messages are written for a terminal too, where a command stands in backticks.
const prose = (text) => text?.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", {}, part) : part));
const paragraphs = (texts) => texts.map((text) => el("p", {}, prose(text)));

const badge = (kind) => el("span", { class: `badge ${kind}` }, kind.replaceAll("_", " "));
const healthOf = (run) => el("span", { class: `health ${run.verdict?.tone}`, title: run.verdict?.headline.replaceAll("`", "") }, run.health.replaceAll("_", " "));

// All that decides a view is after the #, so an address can be shared, and works in a report too.
const address = {
  home: "", // what an address with no # shows
  get hash() {
    return location.hash || this.home;
  },
  get page() {
    return this.hash.replace(/^#\/?/, "").split("?")[0] || "runs";
  },
  get query() {
    return new URLSearchParams(this.hash.split("?").slice(1).join("?"));
  },
  to: (page, pairs) => `#/${page}?${new URLSearchParams(pairs)}`,
  change(changes) {
    const query = this.query;
    for (const [key, value] of Object.entries(changes)) {
      query.delete(key);
      for (const one of [value].flat()) if (one != null && one !== "") query.append(key, one);
    }
    history.replaceState(null, "", this.to(this.page, query));
    dispatchEvent(new Event("hashchange"));
  },
};

const narrow = matchMedia("(max-width: 700px)");
