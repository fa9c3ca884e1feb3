// Builds elements. Text from the report only ever becomes text nodes, never markup.
"use strict";

const ROWS_AT_ONCE = 50;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), children);
const note = (...children) => html("p", { class: "note" }, children);
const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);
const meter = (share) => html("div", { class: "meter" }, html("div", { style: `width:${100 * share || 0}%` }));

// Its content is made when it is first opened, so a closed job costs nothing.
function disclosure(kind, summary, content, open = false) {
  const details = html("details", { class: kind }, html("summary", {}, summary));
  if (open) return filled(details, { open: "" }, [content()]);
  details.addEventListener("toggle", () => filled(details, {}, [content()]), { once: true });
  return details;
}

// Appends the first items to `holder`, and returns a button that appends more.
function inPortions(holder, items, render, portion = ROWS_AT_ONCE) {
  const button = html("button", {});
  let shown = 0;
  button.onclick = () => {
    const upTo = shown ? shown * 4 : portion;
    holder.append(...items.slice(shown, upTo).map((item, place) => render(item, shown + place)));
    shown = upTo;
    button.textContent = `Show more (${integer(Math.max(items.length - shown, 0))} left)`;
    button.hidden = shown >= items.length;
  };
  button.onclick();
  return button;
}

// A heading that starts with "#" marks a column of numbers.
function table(headings, items, cells, portion) {
  const kinds = headings.map((heading) => ({ class: heading.startsWith("#") ? "number" : "" }));
  const head = html("tr", {}, headings.map((heading, n) => html("th", kinds[n], heading.replace("#", ""))));
  const body = html("tbody", {});
  const row = (item) => html("tr", {}, cells(item).map((cell, n) => html("td", kinds[n], cell)));
  const more = inPortions(body, items, row, portion);
  return [html("table", {}, html("thead", {}, head), body), more];
}

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const most = (items, measure) => items.reduce((best, item) => Math.max(best, measure(item)), -Infinity);
const least = (items, measure) => -most(items, (item) => -measure(item));

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

const INTEGER = new Intl.NumberFormat("en");
const integer = (number) => INTEGER.format(number);
const counted = (number, noun) => `${integer(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995) return `${+(1000 * seconds).toPrecision(3)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

function size(bytes) {
  if (bytes === null) return "dynamic";
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// No red, which is for failures.
const JOB_HUES = [218, 172, 266, 42, 196, 312, 100];
const jobColour = (place) => `hsl(${JOB_HUES[place % JOB_HUES.length]} 55% var(--tone))`;
