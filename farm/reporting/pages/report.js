// Reads the report, fills in what earlier releases did not write, and ties its parts to each other.

const REPORT = JSON.parse(document.getElementById("report").textContent);
const JOBS = new Map(REPORT.jobs.map((job) => [job.name, job]));
const VARIANTS = REPORT.jobs.flatMap((job) => job.variants);
const TASKS = REPORT.core_usage.records;
const DRIVER_TASKS = REPORT.jobs.flatMap((job) => (job.driver_tasks ?? []).map((task) => ({ ...task, job })));
// Workers keep their own clocks, so their tasks may lie outside the driver's span.
const ORIGIN = Math.min(REPORT.start, least(TASKS, (task) => task.start));

// Steps of the golden ratio never come back to a hue. They leave out red, which is for failures.
function jobColour(place) {
  const hue = 60 + 280 * ((0.7 + 0.618034 * place) % 1);
  return `oklch(calc(var(--tone) + ${[0, 0.06, -0.06][place % 3]}) 0.11 ${hue.toFixed(1)})`;
}

REPORT.jobs.forEach((job, place) => {
  job.colour = job.status === "ok" ? jobColour(place) : "oklch(calc(var(--tone) - 0.06) 0.17 25)";
  for (const variant of job.variants) {
    const bound = Object.entries({ ...variant.dims, ...variant.pins }).map((pair) => pair.join("="));
    Object.assign(variant, { job, name: [variant.target, ...bound].join(" "), gates: variant.gates ?? [] });
    for (const shard of variant.shards) shard.variant = variant;
  }
});

const SHARDS = VARIANTS.flatMap((variant) => variant.shards);
// In a mix, a shard's precision follows its digest.
const bareDigest = (shard) => shard.digest.split("-")[0];
const SHARDS_BY_DIGEST = grouped(SHARDS, bareDigest);
// Code that several variants or jobs use counts once.
const codeKey = (shard) => JSON.stringify(shard.key) + shard.digest;
const DISTINCT_SHARDS = [...grouped(SHARDS, codeKey).values()].map((same) => ({
  shard: same.find((shard) => shard.origin === "compiled") ?? same[0],
  uses: sum(same, (shard) => shard.uses),
}));

const took = (span) => span.end - span.start;
const startOf = (span) => `${(span.start - ORIGIN).toFixed(2)} s`;
const isLossy = (shard) => (shard?.precision ?? "exact") !== "exact";
const isOnOneCore = (kernel) => kernel.workgroups === 1;

// Undefined for a plan or a link, and for a shard that was split or whose job failed early.
function shardOf(task) {
  const same = (SHARDS_BY_DIGEST.get(task.shard) ?? []).filter((shard) => shard.variant.target === task.target);
  return largestFirst(same, (shard) => 2 * (shard.variant.job.name === task.job) + (shard.recipe === task.recipe))[0];
}

// Each cluster has its shard, or else its part of the fallback nodes, which are listed in the same order.
// Clusters of one `kind` are repeats of each other.
const clustersOf = remembered((variant) => {
  const shards = new Map(variant.shards.map((shard) => [shard.digest, shard]));
  const times = variant.latency?.cluster_seconds ?? [];
  const total = sum(times, (seconds) => seconds);
  let taken = 0;
  return variant.graph.map((cluster, place) => {
    const fallbacks = cluster.shard ? [] : variant.fallbacks.slice(taken, (taken += cluster.nodes));
    const kind = cluster.shard ?? JSON.stringify(fallbacks.map((each) => each.op));
    const time = total && place < times.length ? { seconds: times[place], share: times[place] / total } : {};
    return { ...cluster, ...time, variant, place, kind, fallbacks, shard: shards.get(cluster.shard) };
  });
});

const hasShares = (variant) => Boolean(variant.latency?.cluster_seconds?.some(Boolean));

// For each cluster, its nodes as {node, op, cluster}, with the reason of those that fall back.
const membersOf = remembered(async (variant) => {
  let stored = [];
  if (variant.members) {
    const bytes = Uint8Array.from(atob(variant.members), (letter) => letter.charCodeAt(0));
    stored = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  }
  return clustersOf(variant).map((cluster) => {
    const nodes = cluster.shard ? (stored[cluster.place] ?? []).map(([node, op]) => ({ node, op })) : cluster.fallbacks;
    return nodes.map((each) => ({ ...each, cluster }));
  });
});
