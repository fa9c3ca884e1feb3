// When each job was open, and what each slot did meanwhile. Places are percentages, so text keeps its size.

const SPAN = Math.max(REPORT.end, most(TASKS, (task) => task.end)) - ORIGIN || 1;
const BUSY_STEPS = 600;
const TICK_PIXELS = 64;
const DEEPEST_ZOOM = 256;

const along = (seconds) => `${((100 * seconds) / SPAN).toFixed(4)}%`;
const lane = (kind, name, ...content) =>
  html("div", { class: `lane ${kind}` }, html("div", { class: "label" }, name), html("div", { class: "track" }, content));

function bar(span, kind, job, view, text, description) {
  const style = `left:${along(span.start - ORIGIN)};width:${along(took(span))};--job:${job?.colour ?? "var(--line)"}`;
  const title = `${description}: ${duration(took(span))}, from ${startOf(span)}`;
  return opens(view, { class: `bar ${kind}`, style, title, "aria-label": title, tabindex: -1 }, html("span", {}, text));
}

function jobLane(job) {
  const state = jobState(job);
  return lane("bars", job.name, bar(job, "span pale", job, () => jobView(job), `${state} · ${duration(took(job))}`, `${job.name}, ${state}`));
}

function slotLane([slot, tasks]) {
  const taskBar = (task) => {
    const text = `${task.job} · ${task.task === "compile" ? "" : task.task} ${task.shard.slice(0, 6)}`;
    const description = `${task.job}, ${taskName(task)} on ${slot}`;
    return bar(task, task.task === "compile" ? "task" : "task pale", JOBS.get(task.job), () => taskView(task), text, description);
  };
  return lane("bars", slot, tasks.map(taskBar));
}

function driverLane(tasks) {
  const taskBar = (task) => {
    const name = DRIVER_TASK_NAMES[task.task].toLowerCase();
    return bar(task, "driver", task.job, () => jobView(task.job), `${task.job.name} · ${name}`, `${task.job.name}, ${name} on the driver`);
  };
  return lane("bars", "driver", tasks.map(taskBar));
}

// The one lane that shows a whole farm, however many slots it has.
function busyLane(slots) {
  const busy = new Array(BUSY_STEPS).fill(0);
  for (const task of TASKS) {
    const [from, to] = [task.start, task.end].map((moment) => ((moment - ORIGIN) / SPAN) * BUSY_STEPS);
    for (let step = Math.floor(from); step < to; step++) busy[step] += Math.min(to, step + 1) - Math.max(from, step);
  }
  const outline = busy.map((count, step) => `V${(slots - count).toFixed(2)}H${step + 1}`).join("");
  const frame = { viewBox: `0 0 ${BUSY_STEPS} ${slots}`, preserveAspectRatio: "none", "aria-hidden": true };
  return lane("busy", `Busy, of ${counted(slots, "slot")}`, svg("svg", frame, svg("path", { d: `M0 ${slots}${outline}V${slots}z` })));
}

function drawTicks(chart, axis) {
  const room = Math.max(axis.clientWidth / TICK_PIXELS, 2);
  const [unit, suffix] = SPAN / room > 60 ? [60, "min"] : [1, "s"];
  const rough = SPAN / unit / room;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
  const count = Math.floor((SPAN / unit - rough * 0.7) / step) + 1;
  const tick = (_, n) => html("span", { style: `left:${along(n * step * unit)}` }, `${+(n * step).toPrecision(6)} ${suffix}`);
  refill(axis, Array.from({ length: count }, tick));
  chart.style.setProperty("--tick", along(step * unit));
}

function zoomButtons(frame, chart) {
  let zoom = 1;
  const button = (text, factor) => {
    const onclick = () => {
      const middle = (frame.scrollLeft + frame.clientWidth / 2) / frame.scrollWidth;
      zoom = Math.min(Math.max(zoom * factor, 1), DEEPEST_ZOOM);
      chart.style.width = `${100 * zoom}%`;
      frame.scrollLeft = middle * frame.scrollWidth - frame.clientWidth / 2;
    };
    return html("button", { onclick }, text);
  };
  return [button("Zoom in", 2), button("Zoom out", 0.5)];
}

function timeline() {
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const slots = [...grouped(TASKS, (task) => task.slot)].sort(([one], [other]) => byName(one, other));
  const rows = slots.flatMap(([slot, tasks]) => packed(tasks).map((row) => [slot, row]));
  const axis = lane("axis", "");
  const chart = html(
    "div",
    { class: "chart" },
    axis,
    list("lanes", REPORT.jobs, jobLane, 12),
    list("lanes", packed(DRIVER_TASKS), driverLane, 4),
    TASKS.length && [busyLane(Math.max(REPORT.core_usage.slots, rows.length)), list("lanes", rows, slotLane, 16)],
  );
  new ResizeObserver(() => drawTicks(chart, axis.lastChild)).observe(axis.lastChild);

  // Tab stops at one bar only, so that a thousand of them do not stand in the way.
  let stop = chart.querySelector(".bar");
  if (stop) stop.tabIndex = 0;
  chart.addEventListener("focusin", ({ target }) => {
    if (!target.matches(".bar")) return;
    stop.tabIndex = -1;
    stop = target;
    stop.tabIndex = 0;
  });

  const frame = withArrowKeys(html("div", { class: "scroll" }, chart), ".bars");
  const hint = TASKS.length ? "Select a bar for its details. The arrow keys move between bars." : "No worker was needed.";
  return [frame, html("div", { class: "tools" }, note(hint), zoomButtons(frame, chart))];
}
