// Sums over lists, and numbers as people read them.
"use strict";

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const most = (items, measure) => items.reduce((best, item) => Math.max(best, measure(item)), -Infinity);
const least = (items, measure) => -most(items, (item) => -measure(item));
const largestFirst = (items, measure) => [...items].sort((one, other) => measure(other) - measure(one));
const unique = (items) => [...new Set(items)];

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

function remembered(compute) {
  const known = new Map();
  return (key) => (known.has(key) ? known : known.set(key, compute(key))).get(key);
}

// Deals spans {start, end} into rows in which none overlap, each into the first row that has room.
function packed(spans) {
  const rows = [];
  for (const span of largestFirst(spans, (each) => -each.start)) {
    const row = rows.find((each) => each.at(-1).end <= span.start);
    if (row) row.push(span);
    else rows.push([span]);
  }
  return rows;
}

const INTEGER = new Intl.NumberFormat("en");
const integer = (number) => INTEGER.format(number);
const counted = (number, noun) => `${integer(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share || 0).toFixed((share > 0 && share < 0.0995) || (share > 0.99 && share < 0.9995) ? 1 : 0)}%`;
const errorShare = (part) => (part >= 1e-4 ? `${+(100 * part).toPrecision(3)}%` : part ? part.toExponential(1) : "0");
const short = (digest) => digest.slice(0, 12);

function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.0009995) return `${+(1e6 * seconds).toPrecision(3)} µs`;
  if (seconds < 0.9995) return `${+(1000 * seconds).toPrecision(3)} ms`;
  if (seconds < 120) return `${+seconds.toPrecision(3)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

function size(bytes) {
  if (bytes === null) return "dynamic";
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1) / 0.9995) / 3), 4);
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
