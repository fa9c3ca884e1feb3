// How long a call takes, beside onnxruntime, and the gates that a variant was held to.

const withSpread = (seconds, spread) => [duration(seconds), spread && soft(` ±${percent(spread / 2 / seconds)}`)];

// The rule of `farm diff`: the two interquartile ranges together, or this share of onnxruntime's time if that is more.
const LEAST_NOISE = 0.05;

function speed({ seconds, spread_seconds: spread, onnxruntime_seconds: theirs, onnxruntime_spread_seconds: theirSpread }) {
  if (Math.abs(seconds - theirs) <= Math.max(spread + theirSpread, LEAST_NOISE * theirs)) return ["theirs", "within the noise"];
  return seconds < theirs ? ["ok", "faster"] : ["fallback", "slower"];
}

const ratio = ({ seconds, onnxruntime_seconds: theirs }) => theirs && `${(seconds / theirs).toFixed(2)}×`;
const speedBadge = (latency) => latency.onnxruntime_seconds && badge(...speed(latency));
const comparison = (latency) => latency.onnxruntime_seconds && [soft(`· ${ratio(latency)} onnxruntime's `), speedBadge(latency)];

function profileNote({ seconds, cluster_seconds: times }) {
  const total = duration(sum(times, (each) => each));
  return note(`These times are from a separate, profiled run, and add up to ${total}. The timed call took ${duration(seconds)}.`);
}

function latencyTable(variants) {
  const cells = (variant) => {
    const { seconds, spread_seconds: spread, onnxruntime_seconds: theirs, onnxruntime_spread_seconds: theirSpread } = variant.latency;
    const longer = Math.max(seconds, theirs ?? 0);
    return [
      whereIs(variant),
      withSpread(seconds, spread),
      theirs ? withSpread(theirs, theirSpread) : "not timed",
      ratio(variant.latency),
      speedBadge(variant.latency),
      theirs && [meter(seconds / longer), meter(theirs / longer, "theirs")],
      integer(variant.latency.threads),
    ];
  };
  const rows = largestFirst(variants, ({ latency }) => latency.seconds / (latency.onnxruntime_seconds ?? Infinity));
  return [
    table(["Variant", "#Bundle", "#onnxruntime", "#Ratio", "Bundle is", "", "#Threads"], rows, cells, 8),
    note("Medians of one call, ± half the interquartile range. Select a variant for each cluster's share of a profiled run."),
  ];
}

function latencyFacts(latency) {
  const shapes = Object.entries(latency.input_shapes).map(([name, shape]) => `${name} [${shape.join(", ")}]`);
  return facts(
    ["Bundle", [withSpread(latency.seconds, latency.spread_seconds), " ", comparison(latency)]],
    ["onnxruntime", latency.onnxruntime_seconds && withSpread(latency.onnxruntime_seconds, latency.onnxruntime_spread_seconds)],
    ["Timed on", `${latency.host ? `${latency.host}: ` : ""}${latency.cpu}, ${counted(latency.threads, "thread")}`],
    ["Inputs", shapes.join(", ")],
  );
}

function gateList(gates) {
  const entry = ({ gate, passed, detail }) =>
    html("li", {}, badge(passed ? "ok" : "failed", passed ? "passed" : "missed"), " ", code(gate), " ", soft(detail));
  return gates.length && html("ul", { class: "gates" }, largestFirst(gates, (each) => !each.passed).map(entry));
}
