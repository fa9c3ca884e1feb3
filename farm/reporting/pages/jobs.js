// The list of jobs, and all that the report says of each variant.

const OPEN_JOBS = 5;

const jobState = (job) => (job.status === "failed" ? "failed" : job.unchanged ? "up to date" : "built");
const errorOf = (job) => job.error && html("pre", { class: "failed" }, job.error);

function jobList() {
  const isFew = REPORT.jobs.length <= OPEN_JOBS;
  const jobs = largestFirst(REPORT.jobs, (job) => job.status !== "ok");
  // Each job is drawn once, so what was opened in it outlasts a search.
  const entry = remembered((job) => {
    const summary = [swatch(job), html("b", {}, named(job.name)), " ", jobBadges(job)];
    return disclosure("job", summary, () => (job.variants.length ? variantList(job) : errorOf(job)), isFew || job === jobs[0]);
  });
  const draw = (found) => list("jobs", found, entry, 30);
  const legend = note(
    [badge("compiled", "compiled"), badge("cached", "from the cache"), badge("fallback", "on onnxruntime")].map((each) => [each, " "]),
    VARIANTS.some(hasShares) && "A percentage is a box's share of a profiled run. ",
    DOUBTED_SHARDS.length && "A striped box was not fully checked. ",
    "Clusters run from left to right, and a frame holds a block that repeats. Select a cluster for its nodes.",
  );
  return [legend, isFew ? draw(jobs) : searchable("Filter jobs by name", "job", jobs, (job) => job.name, draw)];
}

function jobBadges(job) {
  const count = (measure) => sum(job.variants, measure);
  const warning = (number, noun) => number && badge("fallback", counted(number, noun));
  const gates = job.variants.flatMap((variant) => variant.gates);
  const missed = sum(gates, (gate) => !gate.passed);
  return [
    badge(job.status, jobState(job)),
    gates.length && (missed ? badge("failed", `${counted(missed, "gate")} missed`) : badge("ok", `${counted(gates.length, "gate")} passed`)),
    warning(count((variant) => variant.fallback_nodes), "fallback node"),
    checkBadges(job.variants.flatMap((variant) => variant.shards)),
    soft(job.variants.length ? `${counted(job.variants.length, "variant")} in ${duration(took(job))}` : `after ${duration(took(job))}`),
  ].map((each) => each && [each, " "]);
}

const variantList = (job) => list("variants", job.variants, variantEntry, 8);

function variantEntry(variant) {
  const { latency } = variant;
  const counts = `${counted(variant.nodes, "node")}, ${counted(variant.clusters, "compiled cluster")}, ${counted(variant.distinct_clusters, "shard")}`;
  return html(
    "div",
    { class: "variant" },
    html(
      "p",
      {},
      named(variant.name),
      " ",
      checkBadges(variant.shards),
      latency && [" ", soft(`· ${duration(latency.seconds)} a call `), comparison(latency)],
      variant.gates.map(({ gate, passed }) => passed && [" ", badge("ok", `passes ${gate}`)]),
    ),
    errorLines(variant).map((line) => line && html("p", { class: "accuracy" }, line)),
    clusterGraph(variant),
    variant.mix && mixChoice(variant),
    gateList(variant.gates.filter((gate) => !gate.passed)),
    disclosure("more", counts, () => variantDetails(variant)),
  );
}

// The usual rule's verdict, and the error that the verdict does not tell.
function errorLines({ verified, accuracy }) {
  const ruled = verified?.by_gates ? null : verified;
  const inputs = accuracy?.generated_inputs ? ", on generated inputs" : "";
  const figure = (error, reference) => `relative error ${errorShare(error)} against ${reference?.split("/").at(-1) ?? "the source model"}${inputs}`;
  // The first release's reports have no relative error.
  const agreed = () =>
    ruled.relative_error == null ? badge("ok", "verified") : [badge("ok", "agrees with onnxruntime"), " ", soft(figure(ruled.relative_error))];
  return [
    ruled && (ruled.ok ? agreed() : badge("failed", "differs from onnxruntime")),
    accuracy && (accuracy.reference || !ruled) && named(accuracy.relative_error === null ? accuracy.detail : figure(accuracy.relative_error, accuracy.reference)),
  ];
}

function variantDetails(variant) {
  return [
    facts(
      ["Model", variant.job.model],
      ["CPU", variant.cpu],
      ["Shared code", variant.shared_dims?.length && `It also serves the other sizes of ${variant.shared_dims.join(" and ")}.`],
      ["Own code", variant.static_because],
      ["Verified", !variant.verified?.by_gates && variant.verified?.detail],
      ["Accuracy", variant.accuracy && `${variant.accuracy.detail} (on ${variant.accuracy.host})`],
    ),
    variant.gates.length && part("Gates", gateList(variant.gates)),
    variant.mix?.trials.length && part("Mixes", mixTable(variant.mix)),
    variant.latency && part("Latency", latencyFacts(variant.latency)),
    variant.graph.length && part("Clusters", clusterFinder(variant)),
    variant.shards.length && part("Shards", shardTable(variant)),
    part("Memory for activations", memoryTable(variant.memory)),
  ];
}

function memoryTable(memory) {
  const live = largestFirst(memory.live_at_peak, (tensor) => tensor.bytes);
  const peak = memory.estimated_peak_bytes;
  const cells = (tensor) => [named(tensor.name), size(tensor.bytes), peak && meter(tensor.bytes / peak)];
  const dynamic = "The peak depends on the inputs, so only the tensors of a known size are listed.";
  return [
    facts(["Estimated peak", size(peak)], ["IREE allocates", size(memory.allocated_bytes)]),
    live.length && [table(["Live at the peak", "#Size", ""], live, cells, 8), peak === null && note(dynamic)],
  ];
}

function variantView(variant) {
  const content = [clusterGraph(variant), variant.mix && mixChoice(variant), variantDetails(variant)];
  return { title: named(variant.name), subtitle: jobLink(variant.job), content };
}

function jobView(job) {
  const tasks = TASKS.filter((task) => task.job === job.name);
  return {
    title: [swatch(job), named(job.name)],
    subtitle: jobBadges(job),
    content: [
      facts(
        ["Model", job.model],
        ["Start", `${startOf(job)} into the build`],
        ["Took", duration(took(job))],
        ...(job.driver_tasks ?? []).map((task) => [DRIVER_TASK_NAMES[task.task], `${duration(took(task))}, from ${startOf(task)}`]),
      ),
      errorOf(job),
      variantList(job),
      tasks.length && part("Its longest tasks", taskTable(tasks, 4)),
    ],
  };
}
