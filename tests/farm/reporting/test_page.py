"""The page in Chromium, for real builds that are cold, cached, failed, tuned and large."""

import base64
import itertools
import json
import re
import zlib

import pytest
from playwright.sync_api import expect

import farm
from benchmarks.chromium import CHROMIUM, chromium
from farm.reporting.pages.html import report_page
from tests.farm.reporting import reports
from tests.farm.reporting.reader import WIDTHS, Reader
from tests.farm.reporting.reports import COPIES, DEPTH, FIRST_RELEASE, MARKED_JOB, MARKUP, changed
from tests.releases.stored import SECOND

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
each_hand = pytest.mark.parametrize("hand", WIDTHS)
BUILDS = {
    "cold": reports.SMALL,
    "cached": reports.SMALL,
    "failed": reports.FAILING,
    "tuned": reports.TUNED,
    "large": reports.LARGE,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def made(folder):
    """Reports by name. Each one's page is NAME/report.html."""
    reports.save_models(folder)
    made = {name: reports.build(folder, name, jobs) for name, jobs in BUILDS.items()}
    assert [name for name, report in made.items() if not report.ok] == ["failed"]
    idle = changed(made["cold"].core_usage, records=(), hosts=())
    made["bare"] = changed(made["cold"], jobs=(), core_usage=idle, pass_times={})
    made["vast"] = reports.vast()
    made["doubtful"] = reports.doubtful(made["failed"])
    stored = {name: made[name].model_dump_json().encode() for name in ("bare", "vast", "doubtful")}
    stored["first"], stored["second"] = (
        FIRST_RELEASE.read_bytes(),
        (SECOND / "build/report.json").read_bytes(),
    )
    made["first"] = farm.Report.model_validate_json(stored["first"])
    for name, data in stored.items():
        (folder / name).mkdir()
        (folder / name / "report.html").write_bytes(report_page(data))
    return made


@pytest.fixture(scope="module")
def readers(made):
    with chromium() as browser:
        yield {hand: Reader(browser, hand) for hand in WIDTHS}


@pytest.fixture
def read(readers, folder):
    for reader in readers.values():
        reader.complaints.clear()
    yield lambda name, hand="mouse": readers[hand].open(folder / name / "report.html")
    assert [complaint for reader in readers.values() for complaint in reader.complaints] == []


def members(variant):
    return json.loads(zlib.decompress(base64.b64decode(variant.members)))


def seconds(text):
    number, unit = re.search(r"([\d.]+) (µs|ms|s|min)\b", text).groups()
    return float(number) * {"µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60}[unit]


def rounded(figure):
    return pytest.approx(figure, rel=0.03)


@each_hand
def test_every_fallback_node_is_found_with_its_reason(read, made, hand):
    reader = read("large", hand)
    reader.choose(reader.find("#outside"))
    reader.show_all("#fallbacks")
    groups = reader.find("#fallbacks .group").evaluate_all(
        """groups => groups.map((group) => [".link", ".reason", ".nodes .link"].map(
          (selector) => [...group.querySelectorAll(selector)].map((each) => each.innerText)))"""
    )
    found = [(links[0], node, reason) for links, (reason,), nodes in groups for node in nodes]
    jobs = made["large"].jobs
    assert found == [(job.name, each.node, each.reason) for job in jobs for each in job.variants[0].fallbacks]
    assert len(found) == DEPTH + 4 * COPIES
    assert reader.flaws() == []


@each_hand
def test_the_slowest_shard_is_found_with_its_slot_and_start(read, made, hand):
    reader, report = read("tuned", hand), made["tuned"]
    tasks = sorted(report.core_usage.records, key=lambda record: record.start - record.end)
    slowest = next(task for task in tasks if task.task == "compile")
    start = f"{slowest.start - report.start:.2f} s"
    assert f"{slowest.shard[:6]} on {slowest.slot}, from {start}" in reader.find("#slowest").inner_text()

    reader.show_all("#tasks")
    rows = reader.rows("#tasks")
    assert [(row["Slot"], seconds(row["Took"])) for row in rows] == [
        (task.slot, rounded(task.end - task.start)) for task in tasks
    ]
    assert rows[tasks.index(slowest)]["Start"] == start

    by_lane = sorted(tasks, key=lambda task: (task.slot, task.start))
    for opener in (reader.find("#slowest"), reader.find(".bar.task").nth(by_lane.index(slowest))):
        reader.choose(opener)
        facts = reader.facts()
        assert (facts["Shard"][:12], facts["Slot"]) == (slowest.shard[:12], slowest.slot)
        assert facts["Start"].startswith(start)
        assert reader.flaws() == []
        reader.close_panel()
        assert opener.evaluate("opener => opener === document.activeElement")


@each_hand
def test_the_models_nodes_are_found_in_any_cluster(read, made, hand):
    reader, clusters = read("cold", hand), members(made["cold"].jobs[0].variants[0])

    def shown():
        return [[row["Node"], row["Op"]] for row in reader.rows("dialog")]

    reader.choose(reader.find(".cluster").first)
    assert shown() == clusters[0]
    reader.choose(reader.find("dialog [aria-label='Cluster 6']").first)
    assert shown() == clusters[6] == [[f"layer3/{op}{MARKUP}", op] for op in ("MatMul", "Add", "Tanh", "Mul")]
    assert reader.flaws() == []
    reader.choose(reader.find("dialog button", "Next cluster"))
    assert (shown(), reader.texts("dialog .reason")) == (clusters[7], ["opted out"])
    reader.choose(reader.find("dialog button", "Back"))
    assert shown() == clusters[6]
    reader.choose(reader.find("dialog dd .link"))
    assert reader.facts()["Check"].strip() == "passed"
    assert reader.flaws() == []


def test_a_node_leads_to_its_cluster(read):
    reader = read("large")
    reader.choose(reader.find(".more > summary").first)
    reader.search(".more", "LAYER149/ tanh")
    assert reader.rows(".more div:has(> .tools)") == [
        {"Node": "layer149/Tanh", "Op": "Tanh", "In": "Cluster 298"}
    ]
    reader.search("#fallbacks", "layer77/")
    reader.choose(reader.find("#fallbacks .nodes .link"))
    assert reader.texts("dialog h2") == ["Cluster 155"]


@pytest.mark.parametrize("name", ["cold", "cached", "failed", "tuned", "first", "second", "bare", "doubtful"])
def test_a_page_is_legible_at_any_width(read, name):
    reader = read(name)
    reader.unfold()
    assert {width: flaws for width in (1280, 760, 390) if (flaws := reader.flaws(width))} == {}


def test_flaws_are_noticed(read):
    reader = read("bare")
    reader.find("section").first.evaluate(
        """section => section.innerHTML = `<p style="width:20px">passed</p><pre style="width:200vw">NaN</pre>
          <svg viewBox="0 0 1000 20" width="200"><text y="15">tiny</text></svg>`"""
    )
    kinds = {flaw.partition(":")[0] for flaw in reader.flaws()}
    assert kinds == {
        "the page scrolls sideways",
        "too wide for its box",
        "a broken word",
        "a missing value",
        "too small",
    }


def test_names_stay_text_and_the_page_holds_the_report(read, folder):
    reader = read("cold")
    reader.unfold()
    assert reader.texts(".job > summary b") == [MARKED_JOB, "plain"]
    (text,) = reader.texts("main")
    assert f"layer0/Softmax{MARKUP}" in text and f"dim{MARKUP}=1" in text
    assert reader.find("main :is(img, marquee, script)").count() == 0
    assert json.loads(reader.texts("#report")[0]) == json.loads((folder / "cold/report.json").read_bytes())


def test_a_cached_build_folds_repeats_and_counts_a_shared_shard_once(read, made):
    reader, (shard,) = read("cached"), made["cached"].jobs[0].variants[0].shards
    assert reader.texts(".cluster.cached span") == [f"{shard.digest[:6]} · 4 nodes"] * 2
    assert reader.texts(".cluster.fallback small") == ["Softmax"] * 2
    assert reader.texts(".repeat") == ["\N{MULTIPLICATION SIGN} 4"] * 2
    assert reader.texts(":is(#compiles, #cache, #outside) > b") == ["0", "1", "8"]
    assert seconds(reader.texts("#cache .note")[0]) == rounded(shard.compile_seconds)
    assert "No worker was needed" in reader.texts("#timeline")[0]


def test_failures_come_first_with_their_errors(read, made):
    reader = read("failed")
    assert reader.find("section").first.get_attribute("id") == "failures"
    assert reader.texts("#failures pre") == [job.error for job in made["failed"].jobs[1:]]
    assert reader.texts(".job > summary b") == ["gated", "damaged", "strict", "timed"]
    assert reader.page.title() == "Build report: 3 of 4 jobs failed"


def test_a_missed_gate_shows_its_figures_at_once_and_a_passed_one_on_request(read, made):
    reader, (missed, passed) = read("failed"), made["failed"].jobs[1].variants[0].gates
    lines = [f"missed max_fallback_nodes {missed.detail}", f"passed allowed_fallback_ops {passed.detail}"]
    job = reader.find(".job", "gated")
    assert job.locator(".gates li").all_inner_texts() == lines[:1]
    assert "passes allowed_fallback_ops" in job.inner_text()
    reader.choose(job.locator(".more > summary"))
    assert job.locator(".more .gates li").all_inner_texts() == lines


def test_latency_stands_beside_onnxruntimes_with_each_clusters_share(read, made):
    reader, latency = read("failed", "finger"), made["failed"].jobs[0].variants[0].latency
    (row,) = reader.rows("#latency")
    assert seconds(row["Bundle"]) == rounded(latency.seconds)
    assert seconds(row["onnxruntime"]) == rounded(latency.onnxruntime_seconds)
    assert float(row["Ratio"][:-1]) == rounded(latency.seconds / latency.onnxruntime_seconds)

    reader.choose(reader.find("#latency .link", "host"))
    shares = [100 * each / sum(latency.cluster_seconds) for each in latency.cluster_seconds]
    rows = [row for row in reader.rows("dialog") if "Share" in row]
    shown = {row["Cluster"]: float(row["Share"][:-1]) for row in rows}
    assert shown == pytest.approx({f"Cluster {n}": share for n, share in enumerate(shares)}, abs=0.51)
    assert len(shown) == 8 and list(shown.values()) == sorted(shown.values(), reverse=True)
    (note,) = reader.find("dialog .note", "a separate, profiled run").all_inner_texts()
    assert seconds(note) == rounded(sum(latency.cluster_seconds))
    assert "of a call" not in reader.texts("dialog")[0]
    boxes = [float(text.strip(" %")) for text in reader.texts("dialog .cluster b")]
    assert boxes == pytest.approx([sum(shares[::2]), sum(shares[1::2])], abs=0.51)
    assert reader.flaws() == []


def test_a_tuned_shard_ranks_its_candidates(read, made):
    reader, (shard,) = read("tuned"), made["tuned"].jobs[0].variants[0].shards
    reader.unfold()
    reader.choose(reader.find(".more .link", shard.digest[:12]).first)
    raced = [(row["Recipe"], seconds(row["One call"])) for row in reader.rows("dialog") if "Recipe" in row]
    ranked = sorted(shard.candidates, key=lambda each: each.latency)
    assert len(raced) > 1 and raced == [(each.recipe, rounded(each.latency)) for each in ranked]


def test_a_search_says_when_nothing_matches_and_closes_nothing(read):
    reader = read("large")
    reader.choose(reader.find(".job > summary", "copy-7"))
    reader.choose(reader.find(".job", "copy-7").locator(".more > summary"))
    reader.search("#jobs > .tools", "nothing")
    assert reader.texts("#jobs [role=status]") == ["No job matches “nothing”."]
    reader.search("#jobs > .tools", "COPY-7")
    assert reader.texts(".job > summary b") == ["copy-7"]
    assert reader.find(".job[open] .more[open] table").first.is_visible()


def test_every_job_has_a_named_lane_and_a_colour_of_its_own(read, made):
    reader = read("large", "finger")
    reader.show_all("#timeline")
    names = [job.name for job in made["large"].jobs]
    assert reader.find(".lane:has(.span) .label").all_inner_texts() == names
    colours = reader.find(".job > summary .swatch").evaluate_all(
        "all => all.map((each) => getComputedStyle(each).backgroundColor)"
    )
    assert len(set(colours)) == len(names)
    bar = reader.find(".bar").first
    before = bar.bounding_box()["width"]
    reader.choose(reader.find("button", "Zoom in"))
    assert bar.bounding_box()["width"] > 1.9 * before


def test_the_first_releases_report_lists_its_fallbacks_and_says_what_it_lacks(read, made):
    reader = read("first")
    reasons = {each.reason for job in made["first"].jobs for v in job.variants for each in v.fallbacks}
    assert reasons and set(reader.texts("#fallbacks .reason")) == reasons
    reader.choose(reader.find(".cluster.compiled").first)
    assert "did not record the names" in reader.texts("dialog")[0]
    for opener in (reader.find("dialog dd .link"), reader.find("dialog p .link").first):
        reader.choose(opener)
        assert reader.flaws() == []


def test_a_vast_report_opens_small_and_all_of_it_can_be_reached(read):
    reader = read("vast")
    assert reader.find("*").count() < 3_000
    assert reader.texts("#failures pre") == [MARKUP]

    reader.search("#tasks", "link h19/49")
    reader.choose(reader.find("#tasks .link").first)
    facts = reader.facts()
    assert reader.texts("dialog h2") == ["link x86-64"]
    assert (facts["Job"], facts["Slot"], {"Shard", "Recipe"} & set(facts)) == ("job-9", "h19/49", set())
    reader.close_panel()

    reader.search("#fallbacks", "n9999")
    reader.choose(reader.find("#fallbacks .nodes .link"))
    reader.choose(reader.find("dialog button", "Previous cluster"))
    assert reader.rows("dialog") == [{"Node": "c19998", "Op": "Relu"}]
    reader.close_panel()

    reader.search("#jobs > .tools", "job-42")
    reader.unfold()
    assert reader.facts(".more")["Shared code"] == "It also serves the other sizes of length."
    # No tensor has a share of a dynamic peak.
    assert [row["Size"] for row in reader.rows(".more") if "Size" in row] == ["400 B", "100 B"]
    assert reader.find(".more .meter").count() == 0
    # Long arrows that leave different boxes never share a stretch.
    paths = reader.find(".arrow :first-child").evaluate_all(
        "all => all.map((path) => path.getAttribute('d'))"
    )
    long = [re.match(r"M(\d+) \d+V(\d+)q.*H(\d+)", path) for path in paths]
    stretches = [tuple(map(int, match.groups())) for match in long if match]
    assert len({y for _, y, _ in stretches}) > 5
    for (start, y, end), (other_start, other_y, _) in itertools.permutations(stretches, 2):
        assert y != other_y or not start < other_start < end
    assert "no room for" in reader.texts("#jobs")[0]


def test_whether_all_was_checked_stands_at_the_top(read):
    reader = read("cached")
    assert reader.texts("#checked > *") == ["Shards checked", "1 of 1", "all passed the check"]
    assert reader.find("#unchecked, .striped").count() == 0

    reader, words = read("doubtful", "finger"), ["unchecked", "partly checked", "not run on target"]
    assert reader.texts("#checked b") == ["1 of 4"]
    assert reader.texts("#checked .badge") == [f"1 shard {word}" for word in words]
    reader.choose(reader.find("#checked"))
    assert reader.texts("#unchecked .badge") == words
    assert [text.strip() for text in reader.texts(".cluster em")] == words

    def colours(selector):
        return set(
            reader.find(selector).evaluate_all(
                "all => all.map((it) => getComputedStyle(it).getPropertyValue('--hue'))"
            )
        )

    assert not colours(".cluster") & colours(".badge.ok")
    assert not colours(".cluster.striped") & colours(".cluster.cached:not(.striped)")


def test_nothing_agrees_without_its_relative_error(read):
    reader = read("doubtful", "finger")
    assert reader.texts(".accuracy") == [
        "agrees with onnxruntime relative error 2.0e-7 against the source model, on generated inputs",
        "relative error 25% against float.onnx, on generated inputs",
        "relative error 25% against the source model, on generated inputs",
        "not measured",
        "verified",
    ]
    assert reader.flaws() == []


def test_only_a_difference_beyond_the_noise_is_called_faster(read):
    verdicts = {row["Ratio"][:-1]: row["Bundle is"] for row in read("doubtful").rows("#latency")}
    assert verdicts == {
        "1.50": "slower",
        "0.97": "within the noise",
        "0.80": "within the noise",
        "0.50": "faster",
    }


def test_the_timeline_has_the_benchmark(read, made):
    reader, report = read("failed"), made["failed"]
    (task,) = report.jobs[0].driver_tasks
    assert task.end - task.start == pytest.approx(report.pass_times["bench"], abs=0.5)
    label = reader.find(".bar.driver").get_attribute("aria-label")
    assert label.startswith("timed, benchmark") and seconds(label) == rounded(task.end - task.start)
    reader.choose(reader.find(".bar.driver"))
    assert seconds(reader.facts()["Benchmark"]) == rounded(task.end - task.start)


def test_a_graph_that_is_too_wide_says_so_and_turns_to_the_rest(read):
    reader = read("vast", "finger")
    reader.search("#jobs > .tools", "job-42")
    reader.unfold()
    hidden = """(graph) => {
      const { left, right } = graph.parentNode.getBoundingClientRect();
      const boxes = [...graph.querySelectorAll(".cluster")].map((box) => box.getBoundingClientRect());
      return [(box) => box.left < left - 1, (box) => box.right > right + 1].map((is) => boxes.filter(is).length);
    }"""
    for turns in range(3):
        before, after = reader.find(".graph").evaluate(hidden)
        assert before == turns and after > 90
        expect(reader.find(".pager button:visible")).to_have_text([f"← {before} more", f"{after} more →"])
        reader.choose(reader.find(".pager button").last)
    assert read("cold").find(".pager:visible").count() == 0


@each_hand
def test_the_focus_enters_the_panel_and_back_returns_to_the_same_place(read, hand):
    reader = read("large", hand)
    reader.choose(reader.find(".bar.span").first)
    expect(reader.find("dialog h2")).to_be_focused()
    if hand == "keyboard":
        expect(reader.find("dialog h2")).not_to_have_css("outline-style", "none")
    reader.choose(reader.find("dialog .more > summary"))
    link = reader.find("dialog .more td .link", "Cluster 7")
    link.scroll_into_view_if_needed()
    reader.find("dialog").evaluate(
        "it => it.addEventListener('click', () => (it.left ??= it.scrollTop), true)"
    )
    reader.choose(link)
    expect(reader.find("dialog h2")).to_be_focused()
    reader.choose(reader.find("dialog button", "Back"))
    expect(link).to_be_focused()
    assert reader.find("dialog").evaluate("it => it.left > 0 && it.scrollTop === it.left")


def test_on_a_phone_the_browsers_back_goes_through_the_panel_and_stays_in_the_report(read):
    reader = read("cold", "finger")
    box = reader.find(".cluster").first
    reader.choose(box)
    place = reader.page.evaluate("scrollY")
    reader.choose(reader.find("dialog button", "Next cluster"))
    reader.page.evaluate("history.back()")
    expect(reader.find("dialog h2")).to_have_text("Cluster 0")
    reader.page.evaluate("history.back()")
    expect(box).to_be_focused()
    assert reader.page.evaluate("scrollY") == place > 0 and not reader.find("dialog").is_visible()
