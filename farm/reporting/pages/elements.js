// Builds elements. Text from the report only ever becomes text nodes, never markup.

const MOST_AT_ONCE = 1000;
const NARROW_COLUMNS = 3;
const LONG_NAME = 22;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function refill(element, ...children) {
  element.replaceChildren();
  return filled(element, {}, children);
}

const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), children);
const part = (title, ...children) => [html("h3", {}, title), children];
const note = (...children) => html("p", { class: "note" }, children);
const soft = (...children) => html("span", { class: "soft" }, children);
const code = (text) => html("code", {}, text);
const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);
const tileContent = (label, value, detail) => [soft(label), html("b", {}, value), html("span", { class: "note" }, detail)];
// For the user's own text, which may be one endless word. It breaks at a separator if it can, or else anywhere.
const named = (text) =>
  text.length < LONG_NAME
    ? html("span", { class: "name" }, text)
    : html("span", { class: "name long" }, text.split(/(?<=[/_])/).map((each) => [each, html("wbr", {})]));
const meter = (share, kind = "compiled") =>
  html("div", { class: `meter ${kind}` }, html("div", { style: `width:${100 * share || 0}%` }));

// Rows of [label, value]. A row with no value is left out.
const facts = (...rows) =>
  html("dl", {}, rows.map(([label, value]) => value && [html("dt", {}, label), html("dd", {}, value)]));

// Its content is made when it is first opened, so a closed job costs nothing.
function disclosure(kind, summary, content, open = false) {
  const details = html("details", { class: kind }, html("summary", {}, summary));
  if (open) return filled(details, { open: "" }, [content()]);
  details.addEventListener("toggle", () => filled(details, {}, [content()]), { once: true });
  return details;
}

// Appends the first items to `holder`, and returns a button that appends the rest.
function inPortions(holder, items, render, portion) {
  const button = html("button", { class: "rest" });
  let shown = 0;
  const showUpTo = (end) => {
    const added = items.slice(shown, end).map(render);
    holder.append(...added);
    shown += added.length;
    const left = items.length - shown;
    button.textContent =
      left > MOST_AT_ONCE ? `Show ${integer(MOST_AT_ONCE)} more of ${integer(items.length)}` : `Show all ${integer(items.length)}`;
    button.hidden = !left;
    return added[0];
  };
  button.onclick = () => filled(showUpTo(shown + MOST_AT_ONCE), { tabindex: -1 }, []).focus({ preventScroll: true });
  showUpTo(items.length > portion + 1 ? portion : items.length);
  return button;
}

function list(kind, items, render, portion) {
  const holder = html("div", { class: kind });
  return [holder, inPortions(holder, items, render, portion)];
}

// A heading that starts with "#" marks a column of numbers, and an empty one a column of meters.
// Where there is no room for many columns, each row becomes a card, in which the cells carry their headings.
function table(headings, items, cells, portion = 20) {
  const labels = headings.map((heading) => heading.replace("#", ""));
  const kinds = headings.map((heading) => (heading.startsWith("#") ? "number" : heading ? "" : "gauge"));
  const head = html("tr", {}, labels.map((label, n) => html("th", { class: kinds[n] }, label)));
  const cell = (content, n) => html("td", { class: kinds[n], "data-label": labels[n] }, content);
  const body = html("tbody", {});
  const rest = inPortions(body, items, (item) => html("tr", {}, cells(item).map(cell)), portion);
  // A container query cannot read a variable, but its em is this font size: so the room it asks for is per column.
  const columns = headings.filter(Boolean).length;
  const frame = columns > NARROW_COLUMNS ? { class: "table wide", style: `font-size:${columns}px` } : { class: "table" };
  return [html("div", frame, html("table", {}, html("thead", {}, head), body)), rest];
}

function timeTable(heading, times, portion = 6) {
  const rows = largestFirst(Object.entries(times), ([, seconds]) => seconds);
  const cells = ([name, seconds]) => [named(name), duration(seconds), meter(seconds / rows[0][1])];
  return rows.length ? table([heading, "#Time", ""], rows, cells, portion) : note("Nothing ran.");
}

// A search box over what `draw` makes of the items that match. Each typed word must be in an item's text.
function searchable(label, noun, items, textOf, draw) {
  const lowered = remembered((item) => textOf(item).toLowerCase());
  const results = html("div", {}, draw(items, false));
  const status = html("span", { class: "note", role: "status" });
  const oninput = ({ target: { value } }) => {
    const words = value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = items.filter((item) => words.every((word) => lowered(item).includes(word)));
    const count = found.length ? `${integer(found.length)} of ${counted(items.length, noun)}` : "";
    status.textContent = words.length ? count || `No ${noun} matches “${value.trim()}”.` : "";
    refill(results, found.length && draw(found, words.length > 0));
  };
  const input = html("input", { type: "search", placeholder: label, "aria-label": label, oninput });
  return [html("div", { class: "tools" }, input, status), results];
}

// Left and right move the focus along a row of buttons; up and down, to the nearest button of the next row.
function withArrowKeys(holder, rowSelector) {
  const buttonsOf = (row) => [...(row?.querySelectorAll("button") ?? [])];
  const onkeydown = (event) => {
    const [from, row] = [event.target, event.target.closest(rowSelector)];
    if (!row || event.altKey || event.ctrlKey || event.metaKey) return;
    const [own, rows] = [buttonsOf(row), [...holder.querySelectorAll(rowSelector)]];
    const nearest = (step) =>
      largestFirst(buttonsOf(rows[rows.indexOf(row) + step]), (each) => -Math.abs(each.offsetLeft - from.offsetLeft))[0];
    const next = {
      ArrowLeft: () => own[own.indexOf(from) - 1],
      ArrowRight: () => own[own.indexOf(from) + 1],
      ArrowUp: () => nearest(-1),
      ArrowDown: () => nearest(1),
      Home: () => own[0],
      End: () => own.at(-1),
    }[event.key]?.();
    if (!next) return;
    event.preventDefault();
    next.focus();
  };
  return filled(holder, { onkeydown }, []);
}
