// What the workers did: the longest tasks, and all that is known of one.

const TASK_KINDS = {
  read: "Fetches a job's model, and finds where its weights lie.",
  export: "Exports a checkpoint to ONNX, and compares the result with PyTorch.",
  plan: "Cuts a variant into clusters.",
  compile: "Compiles a shard, and checks its code against onnxruntime.",
  check: "Checks a shard's code against onnxruntime.",
  measure: "Times a shard's candidates, for tuning.",
  link: "Joins a variant's compiled shards into one module.",
  search: "Runs mixes of precisions side by side, for precision=auto.",
  copy: "Copies a model's weights into its bundle.",
  write: "Writes the rest of a bundle, and sends it to the output.",
  verify: "Measures a bundle's errors against onnxruntime.",
  bench: "Times a bundle, alone on its machine.",
};

const DRIVER_TASK_NAMES = { search: "Search", verify: "Verifying", bench: "Benchmark" };

const taskName = (task) => `${task.task} ${short(task.shard) || task.target}`;
const jobOfTask = (task) => (JOBS.has(task.job) ? jobLink(JOBS.get(task.job)) : named(task.job));

function taskTable(tasks, portion) {
  const rows = largestFirst(tasks, took);
  const cells = (task) => [
    link(() => taskView(task), `${task.task} `, task.shard ? code(short(task.shard)) : named(task.target)),
    jobOfTask(task),
    named(task.slot),
    startOf(task),
    duration(took(task)),
    meter(took(task) / took(rows[0])),
    duration(task.cpu_seconds),
    size(task.peak_memory_bytes),
  ];
  return table(["Task", "Job", "Slot", "#Start", "#Took", "", "#CPU", "#Memory"], rows, cells, portion);
}

function longestTasks() {
  const textOf = (task) => [task.task, task.shard, task.job, task.slot, task.target, task.recipe].join(" ");
  const draw = (tasks) => taskTable(tasks, 5);
  return TASKS.length > 6 ? searchable("Filter by task, job or slot", "task", TASKS, textOf, draw) : draw(TASKS);
}

function taskView(task) {
  const shard = shardOf(task);
  const users = shard ? SHARDS_BY_DIGEST.get(shard.digest).filter((each) => codeKey(each) === codeKey(shard)) : [];
  const others = unique(users.map((each) => each.variant.job)).filter((job) => job.name !== task.job);
  const clock = new Date(1000 * task.start).toLocaleTimeString();
  const unused = [code(short(task.shard)), soft(" is in no variant: it was split, it fell back, or its job failed")];
  return {
    title: named(taskName(task)),
    subtitle: soft(TASK_KINDS[task.task]),
    content: [
      facts(
        ["Job", jobOfTask(task)],
        ["Also used by", others.length && list("chips", others, jobLink, 8)],
        ["Shard", shard ? [shardLink(shard), soft(` ${counted(shard.nodes, "node")}`)] : task.shard && unused],
        ["Target", task.target],
        ["Recipe", task.recipe],
        ["Slot", task.slot],
        ["Host", task.host],
        ["Start", [`${startOf(task)} into the build`, soft(`, at ${clock}`)]],
        ["Took", duration(took(task))],
        ["CPU", `${duration(task.cpu_seconds)}, with ${counted(task.threads, "thread")} allowed`],
        ["Peak memory", size(task.peak_memory_bytes)],
      ),
      Object.keys(task.pass_times).length && part("Where its time went", timeTable("Pass", task.pass_times, 12)),
    ],
  };
}
