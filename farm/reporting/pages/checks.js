// How far each shard's code was compared with onnxruntime. Only code that passed on its own target is green.

const CHECKS = {
  unchecked: { kind: "failed", text: "unchecked", meaning: "Its code was never compared with onnxruntime." },
  partly_checked: { kind: "failed", text: "partly checked", meaning: "All that was compared agreed, but a path never reached a result." },
  passed_on_host: { kind: "doubt", text: "not run on target", meaning: "It was right as built for a CPU. The target's own code has not run." },
  passed: { kind: "ok", text: "passed" },
};

const hasPassed = (shard) => shard.check === "passed";
const checkBadge = (shard) => badge(CHECKS[shard.check].kind, CHECKS[shard.check].text);
const whyNotPassed = (shard) => shard.unchecked_reason ?? CHECKS[shard.check].meaning;
const CHECKED_SHARDS = [...grouped(SHARDS, (shard) => codeKey(shard) + shard.check).values()].map(([shard]) => shard);
const DOUBTED_SHARDS = Object.keys(CHECKS).flatMap((check) => CHECKED_SHARDS.filter((shard) => shard.check === check && !hasPassed(shard)));

// One for each way of falling short, the worst first.
function checkBadges(shards) {
  return Object.entries(CHECKS).map(([check, { kind, text }]) => {
    const count = unique(shards.filter((shard) => shard.check === check).map(codeKey)).length;
    return count && check !== "passed" && [badge(kind, `${counted(count, "shard")} ${text}`), " "];
  });
}

function checkTile() {
  const [all, doubted] = [CHECKED_SHARDS.length, DOUBTED_SHARDS.length];
  const content = tileContent("Shards checked", `${integer(all - doubted)} of ${integer(all)}`, doubted ? checkBadges(SHARDS) : "all passed the check");
  const kind = CHECKS[DOUBTED_SHARDS[0]?.check ?? "passed"].kind;
  return all && html(doubted ? "a" : "div", { class: `tile ${kind}`, id: "checked", href: "#unchecked" }, content);
}

function doubtedList() {
  const entry = (shard) =>
    html(
      "div",
      { class: "group" },
      html("p", {}, checkBadge(shard), " ", shardLink(shard), soft(" in "), whereIs(shard.variant)),
      note(whyNotPassed(shard)),
    );
  return DOUBTED_SHARDS.length && list("groups", DOUBTED_SHARDS, entry, 3);
}
