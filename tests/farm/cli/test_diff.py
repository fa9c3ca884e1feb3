"""`farm diff`, on a real report and copies of it with fields changed."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.releases.stored import RELEASED

TIMED = {
    "seconds": 0.1,
    "spread_seconds": 0.004,
    "onnxruntime_seconds": 0.2,
    "threads": 2,
    "cpu": "znver4",
    "input_shapes": {"x": [1, 16]},
}
FAILED = {"status": "failed", "error": "no room\nat all"}


def falling_back(*ops, name="n"):
    return {
        "fallback_nodes": len(ops),
        "fallbacks": [{"node": f"{name}{n}", "op": op, "reason": "refused"} for n, op in enumerate(ops)],
    }


def off_by(error):
    return {"variant": {"accuracy": {"reference": None, "relative_error": error, "host": "h", "detail": ""}}}


@pytest.fixture
def write(cli, first_build):
    """Each keyword is laid over the first of its kind. The shard counts as cached."""

    def write(path, job=(), variant=(), shard=(), key=(), memory=(), latency=None):
        report = first_build[1].model_dump(mode="json")
        first = report["jobs"][0]["variants"][0]
        first["shards"][0]["key"].update(key)
        first["shards"][0].update({"origin": "cached", **dict(shard)})
        first["memory"].update(memory)
        first.update(variant, latency=None if latency is None else TIMED | latency)
        report["jobs"][0].update(job)
        Path(path).write_text(json.dumps(report))

    return write


def case(old, new, verdict, subject="", said=""):
    return pytest.param(old, new, [(verdict, subject, said)] if verdict else [], id=said)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        case({}, {}, None, said="nothing"),
        case({}, {"job": FAILED | {"variants": []}}, "worse", "job", "it now fails: no room"),
        case({"job": FAILED}, {}, "better", "job", "it builds again"),
        case({"job": FAILED}, {"job": FAILED}, "note", "job", "it still fails"),
        case({}, {"variant": falling_back("Erf", "Erf")}, "worse", "fallback", "0 to 2; more: 2 Erf"),
        case({"variant": falling_back("Erf")}, {}, "better", "fallback", "fewer: 1 Erf"),
        case({"variant": falling_back("Erf")}, {"variant": falling_back("If")}, "note", "fallback", "1 If"),
        case({"variant": falling_back("If")}, {"variant": falling_back("If", name="renamed")}, None),
        case({}, {"shard": {"check": "unchecked"}}, "worse", "check", "from 0 to 20"),
        *(
            case(
                {"memory": {"allocated_bytes": 1000}},
                {"memory": {"allocated_bytes": n}},
                verdict,
                "memory",
                said,
            )
            for n, verdict, said in [
                (1060, "worse", "+6.0%"),
                (1040, "note", "+4.0%"),
                (500, "better", "500 B"),
            ]
        ),
        case({"memory": {"allocated_bytes": None}}, {"memory": {"allocated_bytes": 1 << 30}}, None),
        *(
            case({"latency": {}}, {"latency": new}, verdict, "latency", said)
            for new, verdict, said in [
                ({"seconds": 0.11}, "worse", "from 100 ms to 110 ms (+10.0%), beyond the noise of 8 ms"),
                ({"seconds": 0.107}, "same", "within the noise of 8 ms"),
                ({"seconds": 0.11, "spread_seconds": 0.02}, "same", "within the noise of 24 ms"),
                ({"seconds": 0.104, "spread_seconds": 0}, "same", "within the noise of 5 ms"),
                ({"seconds": 0.09}, "better", "-10.0%"),
                ({"seconds": 0.15, "onnxruntime_seconds": 0.3}, "note", "the machine's speed explains it"),
                ({"seconds": 0.05, "onnxruntime_seconds": 0.1}, "note", "the machine's speed explains it"),
                ({"seconds": 0.15, "onnxruntime_seconds": 0.22}, "worse", "onnxruntime went from 200 ms"),
                ({"seconds": 0.15, "onnxruntime_seconds": None}, "worse", "+50.0%"),
                ({"seconds": 1, "cpu": "znver1"}, "note", "the CPU went from znver4 to znver1"),
                ({"seconds": 1, "threads": 1}, "note", "the threads went"),
                ({"seconds": 1, "input_shapes": {"x": [8, 16]}}, "note", "x [8, 16]"),
                (None, "note", "only the old build timed it"),
            ]
        ),
        case(
            {"latency": {}},
            {"latency": {"seconds": 0.15, "onnxruntime_seconds": 0.3}, "shard": {"uses": 6}},
            "worse",
            "latency",
            "onnxruntime went from 200 ms to 300 ms",
        ),
        case(off_by(0.02), off_by(0.031), "note", "accuracy", "from 2% to 3.1%"),
        case(off_by(0.02), off_by(0.0205), None),
        case(off_by(1e-7), off_by(9e-7), None),
        case(off_by(None), off_by(0.02), None),
        case({}, {"shard": {"origin": "compiled"}}, "note", "shards", "the key is the same"),
        case({}, {"key": {"compiler": "9.9"}}, "note", "shards", "became 9.9)"),
        case(
            {},
            {"variant": {"gates": [{"gate": "g", "passed": False, "detail": "d"}]}},
            "worse",
            "gate",
            "g: d",
        ),
    ],
)
def test_each_finding(cli, write, old, new, expected):
    write("old.json", **old), write("new.json", **new)
    ran = cli("diff", "old.json", "new.json", "--json")
    changes = json.loads(ran.out)["changes"]
    assert [(each["verdict"], each["subject"]) for each in changes] == [each[:2] for each in expected]
    assert all(said in change["detail"] for change, (*_, said) in zip(changes, expected, strict=True))
    assert ran.status == any(verdict == "worse" for verdict, *_ in expected)


def test_the_threshold_can_be_raised(cli, write):
    write("old.json", latency={}), write("new.json", latency={"seconds": 0.12})
    assert [cli("diff", "old.json", "new.json", "--threshold", n).status for n in (19, 21)] == [1, 0]


def test_a_new_variants_shards_are_explained_by_the_nearest_old_one(cli, built):
    Path("plan.json").write_text(cli("plan", "model.onnx", "--dim", "batch=2", "--json").out)
    assert cli("diff", "build", "plan.json").out.splitlines() == [
        "note    model, host batch=2: variant: it is new",
        "note    model, host batch=2: shards: 1 shard to compile;"
        " changed: boundary (the types or shapes at its boundary)",
        "note    model, host batch=1: variant: it is no longer built",
        "nothing got worse",
    ]


def test_names_stay_text_in_markdown(cli, write):
    name = r"a|b\|c <img src=x> [l](u) *e* _f_ __g__ `h` ~~i~~ &amp; a_b"
    write("old.json", job={"name": name})
    write("new.json", job={"name": name}, variant=falling_back("Erf", name=f"{name}\n# x"))
    tokens = MarkdownIt("js-default", {"html": True}).parse(
        cli("diff", "old.json", "new.json", "--markdown").out
    )
    cells = [[(c.type, c.content) for c in token.children] for token in tokens if token.type == "inline"]
    assert (len(cells), cells[0], cells[7]) == (11, [("text", "1 thing got worse")], [("text", name)])
    ((kind, detail),) = cells[10]
    assert (kind, f'"{name}\\n# x0"' in detail) == ("text", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_first_releases_report_is_read_however_it_was_saved(cli, encoding):
    text = (RELEASED / "build/report.json").read_text()
    Path("saved.json").write_text(text, encoding, newline="\r\n")
    ran = cli("diff", RELEASED / "build", "saved.json")
    assert (ran.status, ran.out.splitlines()[-1]) == (0, "nothing got worse")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is not a build's report.json"),
        ("[]", "is not a build's report.json"),
        ('{"format": 1, "version": "1", "jobs": 3}', "or is a damaged one"),
        ('{"format": 2, "version": "9", "jobs": []}', "only reports of format 1"),
    ],
)
def test_what_is_no_report_is_refused(cli, content, said):
    Path("bad.json").write_text(content)
    ran = cli("diff", "bad.json", "bad.json")
    assert (ran.status, said in ran.err) == (2, True)
