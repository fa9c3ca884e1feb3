// Every node that runs on onnxruntime, grouped by job, op and reason.

// A node that falls back for one reason in several variants of a job is listed once.
function fallbackNodes(job) {
  const listed = job.variants
    .filter((variant) => variant.fallbacks.length)
    .flatMap((variant) => {
      const namesakes = new Map(); // Names need not be unique, and may be empty.
      return clustersOf(variant).flatMap((cluster) =>
        cluster.fallbacks.map((each) => {
          const key = JSON.stringify([each.node, each.op, each.reason]);
          namesakes.set(key, (namesakes.get(key) ?? 0) + 1);
          return { ...each, cluster, key: key + namesakes.get(key) };
        }),
      );
    });
  const nodes = [...grouped(listed, (each) => each.key).values()];
  const once = nodes.map((same) => ({ ...same[0], job, variants: same.map((each) => each.cluster.variant) }));
  return largestFirst(once, (each) => each.is_cause ?? true);
}

function fallbackGroup(nodes) {
  const [{ job, op, reason, reproducer, variants, is_cause: isCause = true }] = nodes;
  const inWhich = variants.length < job.variants.length ? `only in ${variants.map((each) => each.name).join("; ")}` : `in all ${variants.length} variants`;
  return html(
    "div",
    { class: "group" },
    html(
      "p",
      {},
      html("b", {}, named(`${integer(nodes.length)} ${op}`)),
      soft(" in "),
      jobLink(job),
      job.variants.length > 1 && soft(`, ${inWhich}`),
      !isCause && soft(", because of other nodes"),
    ),
    html("p", { class: "reason" }, reason),
    reproducer && note("To reproduce: ", code(`reproducers/${job.name}/${reproducer}`)),
    list("nodes", nodes, (each) => clusterLink(each.cluster, nodeName(each)), 12),
  );
}

function fallbackList(jobs) {
  const keyOf = (each) => JSON.stringify([each.job.name, each.op, each.reason, each.reproducer, each.variants.map((v) => v.name)]);
  const draw = (nodes) => list("groups", [...grouped(nodes, keyOf).values()], fallbackGroup, 12);
  const textOf = (each) => [each.node, each.op, each.reason, each.job.name].join(" ");
  return searchable("Filter by node, op, reason or job", "node", jobs.flatMap(fallbackNodes), textOf, draw);
}
