// How long a call takes, beside onnxruntime, and the gates that a variant was held to.

const withSpread = (seconds, spread) => [duration(seconds), spread && soft(` ±${percent(spread / 2 / seconds)}`)];

function ratioBadge({ seconds, onnxruntime_seconds: theirs }, suffix = "") {
  return theirs && badge(seconds <= theirs ? "ok" : "fallback", `${(seconds / theirs).toFixed(2)}×${suffix}`);
}

function latencyTable(variants) {
  const cells = (variant) => {
    const { seconds, spread_seconds: spread, onnxruntime_seconds: theirs, onnxruntime_spread_seconds: theirSpread } = variant.latency;
    const longer = Math.max(seconds, theirs ?? 0);
    return [
      whereIs(variant),
      withSpread(seconds, spread),
      theirs ? withSpread(theirs, theirSpread) : "not timed",
      ratioBadge(variant.latency),
      theirs && [meter(seconds / longer), meter(theirs / longer, "theirs")],
      integer(variant.latency.threads),
    ];
  };
  const rows = largestFirst(variants, ({ latency }) => latency.seconds / (latency.onnxruntime_seconds ?? Infinity));
  return [
    table(["Variant", "#Bundle", "#onnxruntime", "#Ratio", "", "#Threads"], rows, cells, 8),
    note("Medians of one call, ± half the interquartile range. Below 1×, the bundle is faster. Select a variant for each cluster's share."),
  ];
}

function latencyFacts(latency) {
  const shapes = Object.entries(latency.input_shapes).map(([name, shape]) => `${name} [${shape.join(", ")}]`);
  return facts(
    ["Bundle", [withSpread(latency.seconds, latency.spread_seconds), " ", ratioBadge(latency, " onnxruntime's")]],
    ["onnxruntime", latency.onnxruntime_seconds && withSpread(latency.onnxruntime_seconds, latency.onnxruntime_spread_seconds)],
    ["Timed on", `${latency.cpu}, ${counted(latency.threads, "thread")}`],
    ["Inputs", shapes.join(", ")],
  );
}

function gateList(gates) {
  const entry = ({ gate, passed, detail }) =>
    html("li", {}, badge(passed ? "ok" : "failed", passed ? "passed" : "missed"), " ", code(gate), " ", soft(detail));
  return gates.length && html("ul", { class: "gates" }, largestFirst(gates, (each) => !each.passed).map(entry));
}
