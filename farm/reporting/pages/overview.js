// The figures for the whole build, and the page that holds everything.

const TOP_ROWS = 6;

const variantsOf = (report) => report.jobs.flatMap((job) => job.variants.map((variant) => ({ job, variant })));

// A shard that several variants or jobs use is one shard, with all their uses.
function distinctShards(report) {
  const listed = variantsOf(report).flatMap(({ job, variant }) => variant.shards.map((shard) => ({ ...shard, job })));
  return [...grouped(listed, (shard) => JSON.stringify(shard.key) + shard.digest).values()].map((same) => ({
    ...(same.find((shard) => shard.origin === "compiled") ?? same[0]),
    uses: sum(same, (shard) => shard.uses),
  }));
}

function tiles(report, shards) {
  const tile = (id, label, value, detail) =>
    html("div", { class: "tile", id }, html("span", { class: "soft" }, label), html("b", {}, value), note(detail));
  const variants = variantsOf(report).map(({ variant }) => variant);
  const cached = shards.filter((shard) => shard.origin === "cached");
  const [nodes, outside] = [sum(variants, (each) => each.nodes), sum(variants, (each) => each.fallback_nodes)];
  const byRepeats = sum(shards, (shard) => (shard.uses - 1) * shard.compile_seconds);
  const byCache = sum(cached, (shard) => shard.compile_seconds);
  const clusters = counted(sum(variants, (each) => each.clusters), "cluster");
  const usage = report.core_usage;
  return html(
    "div",
    { class: "tiles" },
    tile("time", "Build time", duration(report.end - report.start), `${duration(usage.cpu_seconds)} of workers' CPU`),
    tile("compiles", "Shards compiled", integer(report.compiles), `${integer(report.cache_hits)} cached, for ${clusters}`),
    tile("repeats", "Saved by repeats", `≈ ${duration(byRepeats)}`, "estimate: one compile a cluster"),
    tile("cache", "Saved by the cache", `≈ ${duration(byCache)}`, "estimate: earlier compile times"),
    tile("outside", "Fallback nodes", integer(outside), `of ${counted(nodes, "node")}`),
  );
}

function timeTable(heading, times) {
  const rows = Object.entries(times).sort((one, other) => other[1] - one[1]);
  const cells = ([name, seconds]) => [name, duration(seconds), meter(seconds / rows[0][1])];
  return rows.length ? table([heading, "#Time", ""], rows, cells, TOP_ROWS) : note("Nothing ran.");
}

function coreUse(usage) {
  if (!usage.records.length) return note("No worker was needed.");
  const byHost = grouped(usage.records, (record) => record.host);
  const cells = (host) => [
    host.host,
    integer(host.slots),
    integer(host.tasks),
    duration(host.cpu_seconds),
    size(Math.max(0, most(byHost.get(host.host) ?? [], (record) => record.peak_memory_bytes))),
    percent(host.utilisation),
  ];
  return [
    table(["Host", "#Slots", "#Tasks", "#CPU", "#Memory", "#Use"], usage.hosts, cells, TOP_ROWS),
    note("Use is CPU time over what the slots could have given, from the first task to the last. Memory is of the largest task."),
  ];
}

function narrowKernels(shards) {
  const narrow = (shard) => shard.kernels.filter(isOnOneCore).length;
  const rows = shards.filter(narrow).sort((one, other) => narrow(other) * other.uses - narrow(one) * one.uses);
  const cells = (shard) => [
    shard.job.name,
    html("code", {}, shard.digest.slice(0, 12)),
    integer(shard.uses),
    `${narrow(shard)} of ${shard.kernels.length}`,
  ];
  return [
    html("h3", {}, "Kernels that run on one core only"),
    rows.length ? table(["Job", "Shard", "#Uses", "#Kernels"], rows, cells, 4) : note("None."),
  ];
}

function analyses(report, shards) {
  const ordering = variantsOf(report).flatMap(({ variant }) => variant.memory.analyses);
  const runs = [...grouped([...ordering, ...shards.flatMap((shard) => shard.analyses)], (each) => each.analysis)];
  const cells = ([name, own]) => {
    const capped = sum(own, (each) => each.capped);
    const fullest = most(own, (each) => (each.capped ? 1 : each.allowance ? each.spent / each.allowance : 0));
    return [name, integer(own.length), capped ? badge("fallback", integer(capped)) : "0", percent(fullest)];
  };
  if (!runs.length) return note("None ran.");
  return [
    table(["Analysis", "#Runs", "#Capped", "#Most spent"], runs, cells),
    note("A capped analysis stops early with a safe answer, which may use more memory."),
  ];
}

function memory(report) {
  const peak = ({ variant }) => variant.memory.estimated_peak_bytes;
  const rows = variantsOf(report).sort((one, other) => peak(other) - peak(one));
  const cells = (row) => [
    [row.job.name, " ", html("span", { class: "note" }, variantName(row.variant))],
    size(peak(row)),
    size(row.variant.memory.allocated_bytes),
  ];
  return table(["Variant", "#Estimated peak", "#IREE allocates"], rows, cells, TOP_ROWS);
}

function page(report) {
  const shards = distinctShards(report);
  const colours = new Map(report.jobs.map((job, n) => [job.name, job.status === "ok" ? jobColour(n) : "var(--failed)"]));
  const colourOf = (name) => colours.get(name);
  const failed = sum(report.jobs, (job) => job.status !== "ok");
  const jobs = counted(report.jobs.length, "job");
  const when = new Date(1000 * report.start).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  return [
    html(
      "header",
      {},
      html("h1", {}, "Build report"),
      failed ? badge("failed", `${integer(failed)} of ${jobs} failed`) : badge("ok", `${jobs} built`),
      html("span", { class: "soft" }, `${when} · compile-farm ${report.version}`),
    ),
    tiles(report, shards),
    section("timeline", "Timeline of jobs and slots", timeline(report, colourOf)),
    html(
      "div",
      { class: "columns" },
      html(
        "div",
        {},
        section("jobs", "Jobs", jobList(report, colourOf)),
        section("memory", "Memory for activations", memory(report)),
        section("compiler", "Inside iree_compile", timeTable("IREE's passes, which nest", report.compiler_times)),
      ),
      html(
        "div",
        {},
        section("passes", "Pass times, over driver and workers", timeTable("Pass", report.pass_times)),
        section("cores", "Core use", coreUse(report.core_usage), narrowKernels(shards)),
        section("analyses", "Capped analyses", analyses(report, shards)),
      ),
    ),
  ];
}

document.querySelector("main").append(...page(JSON.parse(document.getElementById("report").textContent)));
