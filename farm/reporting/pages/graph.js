// A variant's clusters, left to right in the order in which they run, with each run of repeats drawn once.

const LONGEST_PERIOD = 64;
const BOXES_AT_ONCE = 100;
const BOX = { width: 156, height: 48, gap: 28, top: 24 };
// Arrows that pass other boxes run on rails below them.
const RAIL = { first: 20, apart: 8, most: 10 };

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
  const clusters = clustersOf(variant);
  const runs = foldRepeats(clusters);
  const boxOf = [];
  let boxes = 0;
  for (const run of runs) {
    for (let n = 0; n < run.period * run.times; n++) boxOf.push(boxes + (n % run.period));
    run.box = boxes;
    boxes += run.period;
  }
  const holder = html("div", {});
  const rest = html("button", { class: "rest" }, `Draw more of the ${integer(boxes)} boxes`);
  let limit = 0;
  rest.onclick = () => {
    const drawn = holder.querySelectorAll(".cluster").length;
    limit = limit ? limit * 4 : BOXES_AT_ONCE;
    refill(holder, drawRuns(clusters, runs.filter((run) => run.box < limit), boxOf));
    rest.hidden = runs.every((run) => run.box < limit);
    if (drawn) holder.querySelectorAll(".cluster")[drawn].focus();
  };
  rest.onclick();
  return [withArrowKeys(holder, ".graph"), rest];
}

function drawRuns(clusters, runs, boxOf) {
  const count = sum(runs, (run) => run.period);
  const boxes = Array.from({ length: count }, () => ({ clusters: [], readers: new Set() }));
  for (const cluster of clusters.filter(({ place }) => boxOf[place] < count)) {
    const to = boxOf[cluster.place];
    boxes[to].clusters.push(cluster);
    // An arrow that does not lead right joins one repeat to the next, which the frame already says.
    for (const earlier of cluster.directly_after ?? cluster.after) if (boxOf[earlier] < to) boxes[boxOf[earlier]].readers.add(to);
  }
  const { arrows, rails, leftOut } = routed(boxes);
  const width = boxLeft(count) - BOX.gap + 10;
  const height = BOX.top + BOX.height + (rails ? RAIL.first + rails * RAIL.apart : 10);
  const drawing = svg("svg", { width, height }, runs.filter((run) => run.times > 1).map(drawFrame), arrows.map((each) => each.drawn));
  const light = (box) => () => arrows.forEach((each) => each.drawn.classList.toggle("lit", each.ends.includes(box)));
  const lighting = (box) => ({ onpointerenter: light(box), onfocus: light(box), onpointerleave: light(), onblur: light() });
  const buttons = boxes.map((box, n) => filled(drawBox(box.clusters, n), lighting(n), []));
  const frame = html("div", { class: "scroll" }, html("div", { class: "graph", style: `width:${width}px` }, drawing, buttons));
  return [
    frame,
    pager(frame, count),
    leftOut && note(`There is no room for ${counted(leftOut, "long arrow")}. Select a cluster to see all that it reads.`),
  ];
}

// Says how many boxes are out of view on each side, and turns to them. A phone shows no scroll bar.
function pager(frame, count) {
  const step = BOX.width + BOX.gap;
  const turn = (way) => () => (frame.scrollLeft += way * step * Math.max(Math.floor(frame.clientWidth / step), 1));
  const [earlier, later] = [-1, 1].map((way) => html("button", { onclick: turn(way) }));
  const holder = html("div", { class: "pager", hidden: "" }, earlier, later);
  const update = () => {
    const before = Math.max(Math.ceil((frame.scrollLeft - boxLeft(0) - 1) / step), 0);
    const after = Math.max(count - 1 - Math.floor((frame.scrollLeft + frame.clientWidth + 1 - boxLeft(0) - BOX.width) / step), 0);
    Object.assign(earlier, { textContent: `← ${integer(before)} more`, ariaDisabled: !before });
    Object.assign(later, { textContent: `${integer(after)} more →`, ariaDisabled: !after });
    holder.hidden = !frame.clientWidth || !(before || after);
  };
  frame.onscroll = update;
  new ResizeObserver(() => requestAnimationFrame(update)).observe(frame);
  return holder;
}

const boxLeft = (box) => 9 + box * (BOX.width + BOX.gap);

// The long arrows from one box share a stretch of rail, and no other arrow runs along it.
function routed(boxes) {
  const [middle, bottom] = [BOX.top + BOX.height / 2, BOX.top + BOX.height];
  const arrows = [];
  const add = (ends, line, head) =>
    arrows.push({ ends, drawn: svg("g", { class: "arrow" }, svg("path", { d: line }), svg("path", { d: head })) });
  const stretches = boxes.flatMap(({ readers }, from) => {
    const next = boxLeft(from + 1);
    if (readers.has(from + 1)) add([from, from + 1], `M${next - BOX.gap} ${middle}H${next - 2}`, `M${next - 1} ${middle}l-6 -3v6z`);
    const far = [...readers].filter((to) => to > from + 1);
    return far.length ? [{ start: from, end: most(far, (to) => to), far }] : [];
  });
  const rails = packed(stretches);
  rails.slice(0, RAIL.most).forEach((rail, depth) => {
    const y = bottom + RAIL.first + depth * RAIL.apart;
    for (const { start, far } of rail) {
      for (const to of far) {
        const [left, right] = [boxLeft(start) + BOX.width - 16, boxLeft(to) + 16 + depth * 11];
        const line = `M${left} ${bottom}V${y - 6}q0 6 6 6H${right - 6}q6 0 6 -6V${bottom + 6}`;
        add([start, to], line, `M${right} ${bottom + 1}l-3 6h6z`);
      }
    }
  });
  const leftOut = sum(rails.slice(RAIL.most).flat(), (stretch) => stretch.far.length);
  return { arrows, rails: Math.min(rails.length, RAIL.most), leftOut };
}

function drawFrame(run) {
  const [x, width] = [boxLeft(run.box) - 8, run.period * (BOX.width + BOX.gap) - BOX.gap + 16];
  return svg(
    "g",
    { class: "repeat" },
    svg("rect", { x, y: 1, width, height: BOX.top + BOX.height + 7, rx: 9 }),
    svg("text", { x: x + 9, y: 17 }, `× ${integer(run.times)}`),
  );
}

function drawBox(repeats, box) {
  const [{ shard, fallbacks, nodes, variant }] = repeats;
  const ops = shard ? Object.keys(shard.ops) : unique(fallbacks.map((each) => each.op));
  const doubt = shard && !hasPassed(shard) && CHECKS[shard.check];
  const share = sum(repeats, (cluster) => cluster.share ?? 0);
  const style = `left:${boxLeft(box)}px;top:${BOX.top}px;width:${BOX.width}px;height:${BOX.height}px;--share:${100 * share}%`;
  return opens(
    () => clusterView(repeats[0]),
    { class: `cluster ${shard ? shard.origin : "fallback"} ${doubt ? `striped ${doubt.kind}` : ""}`, style },
    html("span", {}, `${shard ? shard.digest.slice(0, 6) : "fallback"} · ${counted(nodes, "node")}`),
    html("small", {}, hasShares(variant) && html("b", {}, `${percent(share)} `), doubt && html("em", {}, `${doubt.text} `), isLossy(shard) && html("b", {}, `${shard.precision} `), ops.join(" ")),
  );
}
