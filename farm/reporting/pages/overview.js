// The figures for the whole build, and the page that holds everything.

const TOP_ROWS = 6;

function tiles() {
  const tile = (id, ...texts) => html("div", { class: "tile", id }, tileContent(...texts));
  const total = (field) => sum(VARIANTS, (variant) => variant[field]);
  const spared = sum(DISTINCT_SHARDS, ({ shard }) => (shard.origin === "cached" ? shard.compile_seconds : 0));
  const [slowest] = largestFirst(TASKS.filter((task) => task.task === "compile"), took);
  const outside = tileContent("Fallback nodes", integer(total("fallback_nodes")), `of ${counted(total("nodes"), "node")}`);
  return html(
    "div",
    { class: "tiles" },
    tile("time", "Build time", duration(took(REPORT)), `${duration(REPORT.core_usage.cpu_seconds)} of workers' CPU`),
    tile("compiles", "Shards compiled", integer(REPORT.compiles), `for ${counted(total("clusters"), "cluster")}`),
    tile("cache", "Shards from the cache", integer(REPORT.cache_hits), spared && `once took ${duration(spared)} to compile`),
    slowest &&
      opens(
        () => taskView(slowest),
        { class: "tile", id: "slowest" },
        tileContent("Slowest shard", duration(took(slowest)), `${slowest.shard.slice(0, 6)} on ${slowest.slot}, from ${startOf(slowest)}`),
      ),
    checkTile(),
    html(total("fallback_nodes") ? "a" : "div", { class: "tile", id: "outside", href: "#fallbacks" }, outside),
  );
}

function failures(jobs) {
  return list("groups", jobs, (job) => html("div", { class: "group" }, jobLink(job), errorOf(job)), 3);
}

function coreUse() {
  const byHost = grouped(TASKS, (task) => task.host);
  const cells = (host) => [
    named(host.host),
    integer(host.slots),
    integer(host.tasks),
    duration(host.cpu_seconds),
    size(Math.max(0, most(byHost.get(host.host) ?? [], (task) => task.peak_memory_bytes))),
    percent(host.utilisation),
  ];
  return [
    table(["Host", "#Slots", "#Tasks", "#CPU", "#Memory", "#Use"], REPORT.core_usage.hosts, cells, TOP_ROWS),
    note("Use is CPU time over what the slots could have given, from the first task to the last. Memory is of the largest task."),
  ];
}

function oneCoreKernels() {
  const weight = ({ shard, uses }) => shard.kernels.filter(isOnOneCore).length * uses;
  const rows = largestFirst(DISTINCT_SHARDS.filter(weight), weight);
  const cells = ({ shard, uses }) => [shardLink(shard), jobLink(shard.variant.job), integer(uses), narrowKernels(shard)];
  return rows.length && table(["Shard", "Job", "#Uses", "#Kernels"], rows, cells, TOP_ROWS);
}

function analyses() {
  const all = [...VARIANTS.map((variant) => variant.memory), ...DISTINCT_SHARDS.map(({ shard }) => shard)].flatMap((each) => each.analyses);
  const cells = ([name, own]) => {
    const capped = sum(own, (each) => each.capped);
    const fullest = most(own, (each) => (each.capped ? 1 : each.allowance ? each.spent / each.allowance : 0));
    return [name, integer(own.length), capped ? badge("fallback", integer(capped)) : "0", percent(fullest)];
  };
  return (
    all.length && [
      table(["Analysis", "#Runs", "#Capped", "#Most spent"], [...grouped(all, (each) => each.analysis)], cells),
      note("An analysis that spends its allowance is capped: it stops with a safe answer, which may use more memory."),
    ]
  );
}

function memory() {
  const rows = largestFirst(VARIANTS, (variant) => variant.memory.estimated_peak_bytes);
  const cells = (variant) => [whereIs(variant), size(variant.memory.estimated_peak_bytes), size(variant.memory.allocated_bytes)];
  return rows.length && table(["Variant", "#Estimate", "#Allocated"], rows, cells, TOP_ROWS);
}

// Of [id, title, content], those that have content.
const sections = (...listed) => listed.filter(([, , content]) => content).map((each) => section(...each));

function page() {
  const failed = REPORT.jobs.filter((job) => job.status !== "ok");
  const timed = VARIANTS.filter((variant) => variant.latency);
  const main = sections(
    ["failures", "Failures", failed.length && failures(failed)],
    ["unchecked", "Not fully checked", doubtedList()],
    ["timeline", "Timeline", timeline()],
    ["tasks", "Longest tasks", TASKS.length && longestTasks()],
    ["jobs", "Jobs", jobList()],
    ["latency", "Latency", timed.length && latencyTable(timed)],
    ["fallbacks", "Fallback nodes", VARIANTS.some((variant) => variant.fallbacks.length) && fallbackList(REPORT.jobs)],
  );
  const minor = sections(
    ["memory", "Peak memory for activations", memory()],
    ["narrow", "Kernels that run on one core only", oneCoreKernels()],
    ["passes", "Pass times, over driver and workers", timeTable("Pass", REPORT.pass_times)],
    ["compiler", "Inside iree_compile", TASKS.length && timeTable("IREE's passes, which nest", REPORT.compiler_times)],
    ["cores", "Core use", TASKS.length && coreUse()],
    ["analyses", "Analyses", analyses()],
  );
  const jobs = counted(REPORT.jobs.length, "job");
  const outcome = failed.length ? `${integer(failed.length)} of ${jobs} failed` : `${jobs} built`;
  const when = new Date(1000 * REPORT.start).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  document.title = `Build report: ${outcome}`;
  return [
    html(
      "header",
      {},
      html("h1", {}, "Build report"),
      badge(failed.length ? "failed" : "ok", outcome),
      soft(`${when} · compile-farm ${REPORT.version}`),
      html("nav", {}, main.map((each) => html("a", { href: `#${each.id}` }, each.firstChild.textContent))),
    ),
    tiles(),
    main,
    html("div", { class: "columns" }, minor),
  ];
}

refill(document.querySelector("main"), page());
document.body.append(PANEL);
