"""Formats 1 and 2, pinned. A change that fails here would strand the bundles that users have."""

import json

import pytest

from farm_runtime import UsageError
from farm_runtime.bundle.calls import number_uses
from farm_runtime.bundle.format import FORMAT, module_file, read_index, sealed
from farm_runtime.bundle.parameters import SCOPE, parameter_key
from farm_runtime.bundle.segments import block_of, segments_of

DIGEST = "0123456789abcdef" * 4


def step(piece, inputs, parameters, outputs):
    ends = {"inputs": inputs, "parameters": parameters, "outputs": outputs}
    return {"shard": DIGEST, "piece": piece, **ends, "handles_empty": True}


def port(value, name, default=None):
    return {
        "value": value,
        "name": name,
        "type": "tensor(int64)",
        "shape": ["n", None, 3],
        "default": default,
    }


INDEX_GUARDS = {
    "indices": [{"node": "lookup", "value": 6, "limits": ["n + 1"], "inputs": ["x"], "when": [[7, True]]}],
    "step": step(None, [7], [], [6]),
    "size_tensors": {"7": {"shape": [1], "elements": ["n"]}},
    "constants": {"8": 0},
}
PROGRAM = {
    "values": [{"name": f"v{number}", "dtype": "int64"} for number in range(9)],
    "inputs": [port(0, "x"), port(1, "w", default=0)],
    "outputs": [port(5, "y")],
    "steps": [
        step("p", [1, 0], [1], [2]),
        step("p", [2, 0], [0], [3]),
        step(None, [3], [], [4]),
        step("p", [4, 2], [1], [5]),
    ],
    "guards": {
        "symbols": {"n": [0, 0]},
        "sizes": [
            {"node": "add", "left": "n", "right": "min(n, 512)", "may_broadcast": True, "unready": [1]}
        ],
        "nonzero": {"n - 1": [3]},
        "by_shape": INDEX_GUARDS,
        "by_contents": INDEX_GUARDS,
    },
    "is_whole": False,
}
TARGET = {
    "name": "host",
    "driver": "local-task",
    "flags": ["--iree-llvmcpu-target-cpu=x86-64"],
    "architecture": "x86_64",
    "cpu": "x86-64",
    "features": ["sse2"],
}
INDEX = {
    "format": 1,
    "name": "job",
    "source": "model.onnx",
    "variants": [
        {"target": TARGET, "dims": {"b": 3}, "runtime": "3.14.0", "module": DIGEST, "program": PROGRAM}
    ],
    "parameters": [
        {"offset": offset, "length": 24, "dtype": 7, "shape": [1, 1, 3]} for offset in (4096, 4160)
    ],
    "weights_length": 8192,
    "shards": DIGEST,
}
SECOND = INDEX | {
    "format": 2,
    "model": {
        **dict.fromkeys(
            ["producer_name", "graph_name", "domain", "description", "graph_description"], "text"
        ),
        "version": 3,
        "custom_metadata_map": {"labels": "cat, dög"},
        "dim_names": {"x": ["n", None, "b"]},
    },
    "checksum": "d21189956c7d03bb9fd1fea86120061d673656c8166bbc9e641f015ad9a30116",
}


def read(folder, index):
    (folder / "bundle.json").write_text(json.dumps(index))
    return read_index(folder)


def test_the_index_has_exactly_these_fields(tmp_path):
    assert FORMAT == 3
    assert json.loads(read(tmp_path, SECOND).model_dump_json(exclude_unset=True)) == SECOND
    assert json.loads(read(tmp_path, with_controls()).model_dump_json()) == with_controls()


def with_controls(**changes):
    """Step 0, then a loop whose body chooses between steps 1 and 2, then step 3."""
    branch = {
        "node": "if",
        "condition": 0,
        "bodies": [{"number": 1, "order": [1]}, {"number": 2, "order": [2]}],
        "results": [[3], [4]],
        "outputs": [9],
        "is_plain": True,
    }
    rows = {"dtype": "int64", "row_shape": [0, 3], "is_reversed": False}
    loop = {
        "node": "loop",
        "body": {"number": 0, "order": [branch]},
        **{"most": 4, "count": None, "starts": None, "goes_on": None, "counter": 10, "counter_rank": 0},
        "carried": [{"first": 2, "current": 11, "following": 9, "last": 12}],
        "scanned": [{"whole": 0, "row": 13, **rows}],
        "stacked": [{"whole": 14, "row": 9, **rows}],
        "tables": [{"node": "lookup", "size": None, "value": 0, "axis": 1}],
        "is_plain": True,
        **changes,
    }
    guards = PROGRAM["guards"]
    further = {"is_conditional": False, "pinned": None, "is_default_pinned": False, "is_seed": False}
    further |= {"table_length": 50}
    program = PROGRAM | {
        "values": [{"name": f"v{number}", "dtype": "int64"} for number in range(15)],
        **{side: [each | further for each in PROGRAM[side]] for side in ("inputs", "outputs")},
        "steps": [
            step("p", [1, 0], [1], [2]),
            step("p", [11, 13], [0], [3]),
            step(None, [11], [], [4]),
            step("p", [12, 14], [1], [5]),
        ],
        "order": [0, loop, 3],
        "padding": None,
        "guards": guards
        | {
            "sizes": [guards["sizes"][0] | {"body": 1, "rule": "in words"}],
            "bodies": [{"body": 2, "by_shape": INDEX_GUARDS, "by_contents": INDEX_GUARDS}],
            "watched": [1],
        },
    }
    return sealed(
        SECOND
        | {
            "format": 3,
            "weights_checksum": DIGEST[:32],
            "graph": DIGEST,
            "parameters": [each | {"narrowed_axis": None} for each in INDEX["parameters"]],
            "model": SECOND["model"] | {"weight_names": ["w"]},
            "variants": [INDEX["variants"][0] | {"program": program}],
        }
    )


def test_the_functions_of_a_program_with_controls(tmp_path):
    program = read(tmp_path, with_controls()).variants[0].program
    assert [(part.function, part.inputs, part.outputs) for part in block_of(program).nested()] == [
        ("segment0", (1, 0), (2,)),
        (None, (2, 0), (12, 14)),
        (None, (0, 11, 13), (9,)),
        ("body1_segment0", (11, 13), (3,)),
        (None, (11,), (4,)),
        ("segment2", (12, 14), (5,)),
    ]


@pytest.mark.parametrize(
    ("changes", "flaw"),
    [
        ({"goes_on": 3}, 'node "loop" reads a value that nothing makes'),
        ({"count": 9}, 'node "loop" reads a value that nothing makes'),
        ({"scanned": []}, "step 1 reads a value that nothing makes"),
        ({"counter": 99}, "a value is not listed"),
        ({"body": {"number": 0, "order": [1]}}, "does not list each step once"),
    ],
)
def test_a_damaged_control_is_refused(tmp_path, changes, flaw):
    with pytest.raises(UsageError, match=flaw):
        read(tmp_path, with_controls(**changes))
    assert read(tmp_path, INDEX).model_dump(exclude={"format", "model"}) == read(tmp_path, SECOND).model_dump(
        exclude={"format", "model"}
    )


@pytest.mark.parametrize("stored", [INDEX, SECOND])
def test_a_field_from_a_later_release_is_ignored(tmp_path, stored):
    assert read(tmp_path, sealed(stored | {"comment": "new"})) == read(tmp_path, stored)


def test_the_checksum_survives_an_editor_but_no_edit(tmp_path):
    text = json.dumps(SECOND, indent=2, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "bundle.json").write_text(text, "utf-8-sig")
    assert read_index(tmp_path) == read(tmp_path, SECOND)
    for edited in (SECOND | {"name": "other"}, SECOND | {"format": 1}, INDEX | {"format": 2}):
        with pytest.raises(UsageError, match="checksum does not match"):
            read(tmp_path, edited)


def test_no_flipped_bit_goes_unseen(tmp_path):
    data = read(tmp_path, SECOND).model_dump_json().encode()
    for place in range(len(data)):
        for bit in range(8) if place < 16 else [place % 8]:
            flipped = data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]
            (tmp_path / "bundle.json").write_bytes(flipped)
            with pytest.raises(UsageError):
                read_index(tmp_path)


def test_the_names_and_numbers_that_stored_modules_rely_on(tmp_path):
    program = read(tmp_path, INDEX).variants[0].program
    whole = program.model_copy(update={"is_whole": True})
    assert [(s.function, s.inputs, s.outputs) for s in (*segments_of(program), *segments_of(whole))] == [
        ("segment0", (1, 0), (2, 3)),
        (None, (3,), (4,)),
        ("segment2", (4, 2), (5,)),
        ("main", (1, 0), (5,)),
    ]
    assert number_uses(s.as_call() for s in program.steps if s.piece) == {"p": {(1,): 0, (0,): 1}}
    assert (SCOPE, parameter_key(12), module_file(DIGEST)) == ("model", "w0000012", "0123456789abcdef.vmfb")
