// A variant's clusters, and the model's nodes in each.

const NO_MEMBERS = "This report is from a release that did not record the names of compiled nodes.";

const nodeName = (member) => (member.node ? named(member.node) : soft("unnamed"));
const codeOf = (cluster) => (cluster.shard ? [shardLink(cluster.shard), precisionBadge(cluster.shard)] : badge("fallback", "fallback"));

function withMembers(variant, draw) {
  const holder = html("div", { "aria-busy": true });
  membersOf(variant)
    .then(draw)
    .catch((error) => note(`The names of the nodes cannot be read: ${error.message}`))
    .then((content) => refill(holder, content).removeAttribute("aria-busy"));
  return holder;
}

function clusterChips(clusters, current) {
  const chip = (cluster) =>
    opens(() => clusterView(cluster), { "aria-label": `Cluster ${cluster.place}`, "aria-current": cluster === current }, `${cluster.place}`);
  return clusters.length && list("chips", clusters, chip, 32);
}

// Where the call was timed, the dearest cluster comes first.
function clusterTable(variant) {
  const isTimed = hasShares(variant);
  const rows = largestFirst(clustersOf(variant), (cluster) => cluster.share ?? 0);
  const cells = (cluster) => [
    clusterLink(cluster),
    codeOf(cluster),
    integer(cluster.nodes),
    ...(isTimed ? [duration(cluster.seconds ?? 0), percent(cluster.share), meter(cluster.share / rows[0].share)] : []),
  ];
  const headings = ["Cluster", "Shard", "#Nodes", ...(isTimed ? ["#Profiled time", "#Share", ""] : [])];
  return [table(headings, rows, cells, 8), isTimed && profileNote(variant.latency)];
}

function clusterFinder(variant) {
  const cells = (member) => [nodeName(member), member.op, clusterLink(member.cluster)];
  const draw = (found, isFiltered) => (isFiltered ? table(["Node", "Op", "In"], found, cells) : clusterTable(variant));
  return withMembers(variant, (members) => [
    searchable("Find a node by name or op", "node", members.flat(), (each) => `${each.node} ${each.op}`, draw),
    !variant.members && variant.clusters && note(NO_MEMBERS),
  ]);
}

function memberTable(cluster, members) {
  if (cluster.shard && !cluster.variant.members) return note(NO_MEMBERS);
  const cells = (member) => [nodeName(member), member.op];
  const nodes = (own) => table(["Node", "Op"], own, cells, 200);
  if (cluster.shard) return nodes(members);
  return [...grouped(members, (each) => each.reason)].map(([reason, own]) => [html("p", { class: "reason" }, reason), nodes(own)]);
}

function clusterView(cluster) {
  const { variant, shard, place } = cluster;
  const all = clustersOf(variant);
  const repeats = all.filter((each) => each.kind === cluster.kind);
  const step = (to, text) => all[to] && opens(() => clusterView(all[to]), {}, text);
  return {
    title: `Cluster ${place}`,
    subtitle: whereIs(variant),
    content: [
      facts(
        ["Shard", shard && [shardLink(shard), " ", badge(shard.origin, shard.origin)]],
        ["Check", shard && [checkBadge(shard), " ", soft(whyNotPassed(shard))]],
        ["Precision", isLossy(shard) && shard.precision],
        ["Runs on", !shard && badge("fallback", "onnxruntime")],
        ["Time", cluster.seconds && `${duration(cluster.seconds)}, ${percent(cluster.share)} of the profiled run`],
        ["Repeats", repeats.length > 1 && clusterChips(repeats, cluster)],
        ["Reads from", clusterChips(cluster.after.map((earlier) => all[earlier]))],
        ["Read by", clusterChips(all.filter((each) => each.after.includes(place)))],
      ),
      html("div", { class: "tools" }, step(place - 1, "Previous cluster"), step(place + 1, "Next cluster")),
      part(`${counted(cluster.nodes, "node")} of the model`, withMembers(variant, (members) => memberTable(cluster, members[place]))),
    ],
  };
}
