// A variant's clusters, left to right in the order in which they run, with each run of repeats drawn once.

const LONGEST_PERIOD = 64;
const BOXES_AT_ONCE = 200;
const BOX = { width: 150, height: 46, gap: 28, top: 24 };

// Gives each cluster its shard, or its share of the fallback nodes, which are listed in the same order.
function describedClusters(variant) {
  const shards = new Map(variant.shards.map((shard) => [shard.digest, shard]));
  let taken = 0;
  return variant.graph.map((cluster) => {
    if (cluster.shard) return { ...cluster, kind: cluster.shard, shard: shards.get(cluster.shard) };
    const fallbacks = variant.fallbacks.slice(taken, (taken += cluster.nodes));
    return { ...cluster, kind: JSON.stringify(fallbacks.map((each) => each.op)), fallbacks };
  });
}

// Splits the clusters into runs {start, period, times}, taking at each place the run that covers most.
function foldRepeats(clusters) {
  const runs = [];
  for (let start = 0; start < clusters.length; ) {
    let best = { start, period: 1, times: 1 };
    for (let period = 1; period <= LONGEST_PERIOD; period++) {
      let end = start + period;
      while (end < clusters.length && clusters[end].kind === clusters[end - period].kind) end++;
      const times = Math.floor((end - start) / period);
      if (times > 1 && times * period > best.times * best.period) best = { start, period, times };
    }
    runs.push(best);
    start += best.period * best.times;
  }
  return runs;
}

function clusterGraph(variant) {
  const clusters = describedClusters(variant);
  const runs = foldRepeats(clusters);
  const boxOf = [];
  let boxes = 0;
  for (const run of runs) {
    for (let n = 0; n < run.period * run.times; n++) boxOf.push(boxes + (n % run.period));
    run.box = boxes;
    boxes += run.period;
  }
  const holder = html("div", { class: "scroll graph" });
  const more = html("button", {});
  let limit = 0;
  more.onclick = () => {
    limit = limit ? limit * 4 : BOXES_AT_ONCE;
    holder.replaceChildren(drawRuns(clusters, runs.filter((run) => run.box < limit), boxOf));
    more.textContent = `Draw more of the ${integer(boxes)} boxes`;
    more.hidden = runs.every((run) => run.box < limit);
  };
  more.onclick();
  return [holder, more];
}

function drawRuns(clusters, runs, boxOf) {
  const boxes = sum(runs, (run) => run.period);
  const edges = new Map();
  clusters.forEach((cluster, place) => {
    // An edge that does not lead right joins one repeat to the next, which the frame already says.
    for (const from of (cluster.directly_after ?? cluster.after).map((earlier) => boxOf[earlier])) {
      const to = boxOf[place];
      if (from < to && to < boxes) edges.set(from * boxes + to, [from, to]);
    }
  });
  const hasArcs = [...edges.values()].some(([from, to]) => to > from + 1);
  return svg(
    "svg",
    { width: boxLeft(boxes) - BOX.gap + 10, height: BOX.top + BOX.height + (hasArcs ? 34 : 10) },
    runs.filter((run) => run.times > 1).map(drawFrame),
    [...edges.values()].map(drawEdge),
    runs.map((run) =>
      clusters.slice(run.start, run.start + run.period).map((each, n) => drawBox(each, run.box + n, run.start + n)),
    ),
  );
}

const boxLeft = (box) => 9 + box * (BOX.width + BOX.gap);

function drawFrame(run) {
  const [x, width] = [boxLeft(run.box) - 8, run.period * (BOX.width + BOX.gap) - BOX.gap + 16];
  return svg(
    "g",
    { class: "repeat" },
    svg("rect", { x, y: 1, width, height: BOX.top + BOX.height + 7, rx: 9 }),
    svg("text", { x: x + 9, y: 17 }, `× ${integer(run.times)}`),
  );
}

function drawEdge([from, to]) {
  const [middle, bottom] = [BOX.top + BOX.height / 2, BOX.top + BOX.height];
  let line = `M${boxLeft(from) + BOX.width} ${middle}H${boxLeft(to)}`;
  let head = `M${boxLeft(to)} ${middle}l-7 -3.5v7z`;
  if (to > from + 1) {
    const [start, end] = [boxLeft(from) + BOX.width - 24, boxLeft(to) + 24];
    const low = bottom + Math.min(18 + 5 * (to - from), 40);
    line = `M${start} ${bottom}C${start} ${low} ${end} ${low} ${end} ${bottom + 6}`;
    head = `M${end} ${bottom}l-3.5 7h7z`;
  }
  return [svg("path", { class: "edge", d: line }), svg("path", { class: "arrow", d: head })];
}

function drawBox({ shard, fallbacks, nodes }, box, place) {
  const x = boxLeft(box);
  const ops = shard ? Object.keys(shard.ops) : [...new Set(fallbacks.map((each) => each.op))];
  const title = shard ? `${shard.digest.slice(0, 6)} · ${counted(nodes, "node")}` : `fallback · ${counted(nodes, "node")}`;
  const detail = shard
    ? `shard ${shard.digest.slice(0, 12)}, ${shard.origin}\n${opCounts(shard)}`
    : fallbacks.slice(0, 10).map((each) => `${each.node}: ${each.reason}`).join("\n");
  return svg(
    "g",
    { class: `cluster ${shard ? shard.origin : "fallback"}` },
    svg("title", {}, `cluster ${place}, ${detail}`),
    svg("rect", { x, y: BOX.top, width: BOX.width, height: BOX.height, rx: 6 }),
    svg("text", { x: x + 10, y: BOX.top + 19 }, title),
    svg("text", { x: x + 10, y: BOX.top + 35, class: "soft" }, clipped(ops.join(" "), 19)),
  );
}

const opCounts = (shard) => Object.entries(shard.ops).map(([op, count]) => `${count} ${op}`).join(", ");
