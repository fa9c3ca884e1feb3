// The list of jobs, and all that the report says of each variant.

const OPEN_JOBS = 5;
const CHECKS = {
  passed: "passed",
  passed_on_host: "passed as built for a CPU; this code has not run",
  partly_checked: "partly checked: a path was not seen",
};

const variantName = (variant) =>
  [variant.target, ...Object.entries({ ...variant.dims, ...variant.pins }).map((pair) => pair.join("="))].join(" ");
const isOnOneCore = (kernel) => kernel.workgroups === 1;

function jobList(report, colourOf) {
  const isFew = report.jobs.length <= OPEN_JOBS;
  const jobs = [...report.jobs].sort((one, other) => (one.status === "ok") - (other.status === "ok"));
  const holder = html("div", {});
  const search = html("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter jobs" });
  search.oninput = () => {
    const matching = jobs.filter((job) => job.name.toLowerCase().includes(search.value.toLowerCase()));
    const list = html("div", {});
    const entry = (job, place) =>
      disclosure("job", jobSummary(job, colourOf), () => jobDetails(job), isFew || place === 0);
    holder.replaceChildren(list, inPortions(list, matching, entry, 100));
  };
  search.oninput();
  const legend = note(
    badge("compiled", "compiled"),
    badge("cached", "from the cache"),
    badge("fallback", "fallback, on onnxruntime"),
    "Clusters run from left to right. A frame holds a block that repeats.",
  );
  return [legend, isFew ? null : search, holder];
}

function jobSummary(job, colourOf) {
  const outside = sum(job.variants, (variant) => variant.fallback_nodes);
  const count = (check) => sum(job.variants, (each) => sum(each.shards, (shard) => shard.check === check));
  const [unchecked, partly] = [count("unchecked"), count("partly_checked")];
  return [
    html("span", { class: "swatch", style: `background:${colourOf(job.name)}` }),
    html("b", {}, job.name),
    badge(job.status, job.status === "failed" ? "failed" : job.unchanged ? "up to date" : "built"),
    outside ? badge("fallback", counted(outside, "fallback node")) : null,
    unchecked ? badge("fallback", counted(unchecked, "unchecked shard")) : null,
    partly ? badge("fallback", counted(partly, "partly checked shard")) : null,
    html("span", { class: "soft" }, `${counted(job.variants.length, "variant")} in ${duration(job.end - job.start)}`),
  ];
}

function jobDetails(job) {
  const list = html("div", { class: "variants" });
  const more = inPortions(list, job.variants, (variant) => variantEntry(job, variant), 8);
  return [job.error && html("pre", { class: "failed" }, job.error), list, more];
}

function variantEntry(job, variant) {
  const counts = [
    counted(variant.nodes, "node"),
    counted(variant.clusters, "cluster"),
    `${integer(variant.distinct_clusters)} distinct`,
  ];
  const verified = variant.verified;
  const verdict = verified && `${verified.ok ? "agrees with" : "differs from"} onnxruntime`;
  return html(
    "div",
    { class: "variant" },
    html(
      "p",
      {},
      variantName(variant),
      " ",
      verified && filled(badge(verified.ok ? "ok" : "failed", verdict), { title: verified.detail }, []),
    ),
    clusterGraph(variant),
    disclosure("more", counts.join(", "), () => [
      note(`Model: ${job.model}`),
      shardTable(variant),
      fallbackTable(job, variant),
      memoryTable(variant.memory),
    ]),
  );
}

function shardTable(variant) {
  const headings = ["Shard", "#Nodes", "#Uses", "Origin", "#Compile", "Check", "#On one core", "#Allocates"];
  return table(headings, variant.shards, (shard) => [
    disclosure("shard", html("code", {}, shard.digest.slice(0, 12)), () => shardDetails(shard)),
    integer(shard.nodes),
    integer(shard.uses),
    badge(shard.origin, shard.origin),
    duration(shard.compile_seconds),
    CHECKS[shard.check] ?? `unchecked: ${shard.unchecked_reason}`,
    `${shard.kernels.filter(isOnOneCore).length} of ${shard.kernels.length}`,
    size(shard.allocated_bytes),
  ]);
}

function shardDetails(shard) {
  const timed = (candidate) => (candidate.latency === null ? "" : `, ${duration(candidate.latency)} a call`);
  const spending = (each) => `${each.analysis} spent ${each.spent} of ${each.allowance ?? "any"}${each.capped ? ", capped" : ""}`;
  const measured = shard.relative_error == null ? "" : `, off by ${(shard.relative_error * 100).toFixed(2)}% in the check`;
  const parts = [
    ["Ops", [opCounts(shard)]],
    ["Paths that the check did not see", shard.unseen_paths ?? []],
    ["Precision", shard.precision === "bf16" ? [`bfloat16 products${measured}`] : []],
    ["Why it was compiled", shard.recompiled_because ? [shard.recompiled_because] : []],
    [`Flags (${shard.recipe})`, shard.flags],
    ["Candidates", shard.candidates.map((each) => each.recipe + timed(each))],
    ["Failed attempts", shard.attempts.map((each) => `${each.recipe}, ${each.kind}: ${each.message}`)],
    ["Analyses", shard.analyses.map(spending)],
    ["Kernels on one core", shard.kernels.filter(isOnOneCore).map((kernel) => kernel.name)],
  ];
  return parts.map(([title, lines]) => (lines.length ? [html("h3", {}, title), html("pre", {}, lines.join("\n"))] : null));
}

function fallbackTable(job, variant) {
  if (!variant.fallbacks.length) return null;
  const causesFirst = [...variant.fallbacks].sort((one, other) => (other.is_cause ?? true) - (one.is_cause ?? true));
  const groups = [...grouped(causesFirst, (each) => JSON.stringify([each.op, each.reason])).values()];
  return [
    html("h3", {}, "Fallbacks"),
    table(["Op", "#Count", "Why", "Nodes"], groups, (group) => [
      group[0].op,
      integer(group.length),
      [group[0].reason, group[0].reproducer && note(`reproducers/${job.name}/${group[0].reproducer}`)],
      group.slice(0, 3).map((each) => each.node).join(", ") + (group.length > 3 ? ", …" : ""),
    ]),
  ];
}

function memoryTable(memory) {
  const live = [...memory.live_at_peak].sort((one, other) => other.bytes - one.bytes);
  const cells = (tensor) => [tensor.name, size(tensor.bytes), meter(tensor.bytes / memory.estimated_peak_bytes)];
  return [
    html("h3", {}, "Memory for activations"),
    html("p", {}, `Estimated peak: ${size(memory.estimated_peak_bytes)}. IREE allocates: ${size(memory.allocated_bytes)}.`),
    live.length ? table(["Live at the peak", "#Size", ""], live, cells, 8) : null,
  ];
}
