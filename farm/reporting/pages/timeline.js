// When each job was open, and what each slot of each host did meanwhile.

const CHART = { width: 1160, labels: 150, axis: 20, tallest: 280 };

function timeline(report, colourOf) {
  const records = report.core_usage.records;
  // Workers keep their own clocks, so their records may lie outside the driver's span.
  const start = Math.min(report.start, least(records, (record) => record.start));
  const span = Math.max(report.end, most(records, (record) => record.end)) - start || 1;
  const x = (moment) => CHART.labels + ((moment - start) / span) * (CHART.width - CHART.labels - 24);
  const bar = (item, kind, job, tip) => ({ from: x(item.start), to: x(item.end), kind, fill: colourOf(job), tip });

  const jobLanes = report.jobs.map((job) => ({
    name: job.name,
    bars: [bar(job, "span", job.name, `${job.name}: ${job.status}, ${duration(job.end - job.start)}`)],
  }));
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const slotLanes = [...grouped(records, (record) => record.slot)]
    .sort(([one], [other]) => byName(one, other))
    .map(([name, own]) => ({ name, bars: own.map((r) => bar(r, `task ${r.task}`, r.job, taskTip(r))) }));

  const jobs = drawLanes(jobLanes, CHART.axis, 15, CHART.tallest / 2);
  const slots = drawLanes(slotLanes, jobs.bottom + 8, 24, CHART.tallest);
  const ticks = tickTimes(span).map((time) => [
    svg("line", { class: "grid", x1: x(start + time), x2: x(start + time), y1: 15, y2: slots.bottom }),
    svg("text", { class: "soft", x: x(start + time), y: 11, "text-anchor": "middle" }, `${time} s`),
  ]);
  const chart = svg("svg", { viewBox: `0 0 ${CHART.width} ${slots.bottom}` }, ticks, jobs.drawn, slots.drawn);
  return [html("div", { class: "scroll" }, chart), records.length ? null : note("No worker was needed.")];
}

// Lanes get thinner as they get more, and then only some are labelled.
function drawLanes(lanes, top, roomy, tallest) {
  const height = Math.max(Math.min(roomy, tallest / lanes.length), 1);
  const thickness = height > 6 ? Math.round(height * 0.7) : height;
  const labelEvery = Math.ceil(13 / height);
  const drawn = lanes.map((lane, place) => {
    const y = top + place * height;
    const label = { class: "soft", x: CHART.labels - 10, y: y + thickness / 2 + 4, "text-anchor": "end" };
    const name = lane.name.length > 22 ? `${lane.name.slice(0, 10)}…${lane.name.slice(-11)}` : lane.name;
    return [
      place % labelEvery ? null : svg("text", label, name),
      lane.bars.map(({ from, to, kind, fill, tip }) => {
        const shape = { x: from, y, width: Math.max(to - from - 1, 1), height: thickness, rx: 2 };
        return svg("rect", { class: kind, style: `fill:${fill}`, ...shape }, svg("title", {}, tip));
      }),
    ];
  });
  return { drawn, bottom: top + lanes.length * height };
}

function tickTimes(span) {
  const decade = 10 ** Math.floor(Math.log10(span / 8));
  const step = decade * [1, 2, 5, 10].find((factor) => span / (decade * factor) <= 10);
  return Array.from({ length: Math.floor(span / step) + 1 }, (_, n) => +(n * step).toPrecision(6));
}

function taskTip(record) {
  return [
    `${record.job}: ${record.task} ${record.shard.slice(0, 12)} (${record.target}, ${record.recipe})`,
    `${duration(record.end - record.start)} on ${record.slot}, ${counted(record.threads, "thread")}`,
    `${duration(record.cpu_seconds)} of CPU, ${size(record.peak_memory_bytes)} at peak`,
  ].join("\n");
}
