// A variant's shards, and all that is known of one.

const narrowKernels = (shard) => `${shard.kernels.filter(isOnOneCore).length} of ${shard.kernels.length}`;
const precisionBadge = (shard) => isLossy(shard) && [" ", badge("theirs", shard.precision)];

function shardTable(variant) {
  const headings = ["Shard", "#Nodes", "#Uses", "Origin", "#Compile", "Check", "#One-core kernels", "#Allocates"];
  return table(headings, variant.shards, (shard) => [
    [shardLink(shard), precisionBadge(shard)],
    integer(shard.nodes),
    integer(shard.uses),
    badge(shard.origin, shard.origin),
    duration(shard.compile_seconds),
    checkBadge(shard),
    narrowKernels(shard),
    size(shard.allocated_bytes),
  ]);
}

function candidateTable({ candidates }) {
  const slowest = most(candidates, (each) => each.latency ?? 0);
  const cells = ({ recipe, latency }) => [named(recipe), ...(latency === null ? ["not timed", ""] : [duration(latency), meter(latency / slowest)])];
  return table(["Recipe", "#One call", ""], largestFirst(candidates, (each) => -(each.latency ?? 2 * slowest)), cells);
}

function kernelTable({ kernels }) {
  const cells = (kernel) => [named(kernel.name), kernel.workgroups === null ? "dynamic" : integer(kernel.workgroups)];
  return table(["Kernel", "#Cores it can use"], largestFirst(kernels, isOnOneCore), cells, 8);
}

function shardView(shard) {
  const { variant } = shard;
  const clusters = clustersOf(variant).filter((cluster) => cluster.shard === shard);
  const tasks = TASKS.filter((task) => task.shard === bareDigest(shard) && task.target === variant.target);
  const error = shard.relative_error == null ? "" : `, off by ${(shard.relative_error * 100).toFixed(2)}% in the check`;
  const spending = (each) => `${each.analysis} spent ${each.spent} of ${each.allowance ?? "any"}${each.capped ? ", capped" : ""}`;
  const lines = (title, texts) => texts.length && part(title, html("pre", {}, texts.join("\n")));
  const time = [duration(sum(clusters, (each) => each.seconds ?? 0)), percent(sum(clusters, (each) => each.share ?? 0))];
  return {
    title: ["Shard ", code(short(shard.digest))],
    subtitle: whereIs(variant),
    content: [
      facts(
        ["Origin", [badge(shard.origin, shard.origin), " ", soft(shard.recompiled_because)]],
        ["Compile", [duration(shard.compile_seconds), shard.origin === "cached" && soft(", in an earlier build")]],
        ["Check", [checkBadge(shard), " ", soft(whyNotPassed(shard))]],
        ["Checked on", shard.checked_on],
        ["Precision", isLossy(shard) && `${shard.precision} products${error}`],
        ["Time", hasShares(variant) && `${time.join(", ")} of the profiled run`],
        ["Allocates", size(shard.allocated_bytes)],
        ["In one buffer", shard.arena_bytes != null && size(shard.arena_bytes)],
        ["Ops", Object.entries(shard.ops).map(([op, count]) => `${count} ${op}`).join(", ")],
        ["Clusters", clusterChips(clusters)],
      ),
      lines("Paths that the check did not see", shard.unseen_paths ?? []),
      tasks.length && part("Its tasks in this build", taskTable(tasks, 4)),
      lines("Failed attempts", shard.attempts.map((each) => `${each.recipe}, ${each.kind}: ${each.message}`)),
      shard.candidates.length && part("Tuning candidates", candidateTable(shard)),
      shard.kernels.length && part("Kernels", kernelTable(shard)),
      lines(named(`Flags (${shard.recipe})`), shard.flags),
      lines("Analyses", shard.analyses.map(spending)),
    ],
  };
}
