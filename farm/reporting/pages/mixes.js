// What `precision=auto` chose for each cluster, and the error and the time of each mix that it ran.

const PLOT = { width: 340, height: 200, left: 42, right: 8, top: 12, bottom: 36, ticks: 5 };
const NAMED_CLUSTERS = 6;

const isChosen = (mix, trial) => String(trial.precisions) === String(mix.chosen);

function mixName(mix, { precisions }) {
  const lossy = [...grouped(precisions.keys(), (n) => precisions[n])].filter(([name]) => name !== "exact");
  const where = (own) => (own.length > NAMED_CLUSTERS ? counted(own.length, "cluster") : own.map((n) => `#${mix.clusters[n]}`).join(", "));
  return lossy.map(([name, own]) => `${name} in ${where(own)}`).join("; ") || "exact";
}

function mixChoice(variant) {
  const { mix } = variant;
  if (mix.skipped) return note(`Every cluster is exact, because ${mix.skipped}.`);
  const clusters = clustersOf(variant);
  const chip = (place, n) => {
    const attributes = { class: mix.chosen[n], "aria-label": `Cluster ${place}, ${mix.chosen[n]}` };
    return opens(() => clusterView(clusters[place]), attributes, soft(`${place} `), mix.chosen[n]);
  };
  return html(
    "div",
    { class: "mix" },
    part("Precision of each cluster that has a choice", list("chips", mix.clusters, (place) => chip(place, mix.clusters.indexOf(place)), 48)),
    part("Relative error of each mix that was tried", mixPlot(mix)),
    note(
      [badge("compiled", "chosen"), badge("ok", "passes the gates"), badge("fallback", "misses them")].map((each) => [each, " "]),
      "A whisker is the margin for other inputs. A hollow mix ran on only some samples.",
    ),
  );
}

// From 0, in round steps.
function plotAxis(largest, from, to) {
  const rough = (largest || 1e-6) / PLOT.ticks;
  const step = [1, 2, 2.5, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const steps = Math.max(Math.ceil(largest / step), 1);
  return { ticks: Array.from({ length: steps + 1 }, (_, n) => n * step), at: (value) => from + ((to - from) * value) / (steps * step) };
}

function mixPlot(mix) {
  const trials = mix.trials.filter((trial) => trial.relative_error !== null);
  const withMargin = (trial) => trial.relative_error * (trial.share_with_margin / trial.share || 1);
  // Only if the tightest gate is `max_relative_error` does every mix meet the limit at one height.
  const limits = trials.filter((trial) => trial.share).map((trial) => trial.relative_error / trial.share);
  const limit = limits.length > 1 && limits.every((each) => Math.abs(each / limits[0] - 1) < 1e-6) ? limits[0] : 0;
  const [bottom, right] = [PLOT.height - PLOT.bottom, PLOT.width - PLOT.right];
  const x = plotAxis(most(mix.trials, (trial) => trial.seconds), PLOT.left, right);
  const y = plotAxis(Math.max(most(trials, withMargin), limit), bottom, PLOT.top);
  const across = (value, kind) => svg("path", { class: kind, d: `M${PLOT.left} ${y.at(value)}H${right}` });
  const text = (left, top, anchor, content) => svg("text", { x: left, y: top, "text-anchor": anchor }, content);
  const point = (trial) => {
    const [cx, cy, chosen, isWhole] = [x.at(trial.seconds), y.at(trial.relative_error), isChosen(mix, trial), trial.samples === mix.samples];
    return svg(
      "g",
      { class: `trial ${chosen ? "compiled" : trial.share <= 1 ? "ok" : "fallback"} ${isWhole ? "whole" : ""}` },
      svg("title", {}, `${mixName(mix, trial)}: ${errorShare(trial.relative_error)} in ${duration(trial.seconds)}`),
      isWhole && svg("path", { d: `M${cx} ${cy}V${y.at(withMargin(trial))}m-3 0h6` }),
      svg("circle", { cx, cy, r: chosen ? 5.5 : 3.5 }),
    );
  };
  const drawing = svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": "Relative error against time" },
    y.ticks.map((each) => [across(each, "rule"), text(PLOT.left - 6, y.at(each) + 4, "end", errorShare(each))]),
    x.ticks.map((each, n) => text(x.at(each), bottom + 16, n === x.ticks.length - 1 ? "end" : "middle", duration(each))),
    text((PLOT.left + right) / 2, PLOT.height - 3, "middle", "Time of a call on one core"),
    limit && [across(limit, "limit"), text(PLOT.left + 4, y.at(limit) - 4, "start", "limit")],
    largestFirst(trials, (trial) => -isChosen(mix, trial)).map(point),
  );
  const leftOut = mix.trials.length - trials.length;
  return [drawing, leftOut && note(`Not drawn: ${integer(leftOut)} whose error has no size, as when an integer result differs.`)];
}

function mixTable(mix) {
  const figure = (value, shown) => (value === null ? "no size" : shown(value));
  const cells = (trial) => [
    [mixName(mix, trial), " ", isChosen(mix, trial) && badge("compiled", "chosen")],
    duration(trial.seconds),
    figure(trial.relative_error, errorShare),
    figure(trial.share, percent),
    figure(trial.share_with_margin, percent),
    integer(trial.samples),
  ];
  const headings = ["Mix", "#One core", "#Error", "#Of the limit", "#With margin", "#Samples"];
  return [
    table(headings, largestFirst(mix.trials, (trial) => -trial.seconds), cells, 8),
    note(`The search took ${duration(mix.seconds)} on `, named(mix.host), "."),
  ];
}
