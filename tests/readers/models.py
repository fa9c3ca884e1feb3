"""Model files, changed field by field in protobuf's wire format, so that their lengths still add up."""

import contextlib
import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.numpy_helper import from_array, to_array

from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.model.wire import bytes_field, fields, read_varint, varint_field
from passes.runner import PassRunner
from tests.farm.model.test_weights_stay_out import fine_tune, typed
from tests.harness.building import parse
from tests.readers.mutation import NUMBERS, TEXTS, changed_bytes, some
from tests.workers.planning.loading.test_inlined_size import BOTH_BRANCHES, TWICE, chain
from workers.planning.loading.load import load_graph

_WORDS = [
    *(
        "Constant",
        "If",
        "Loop",
        "Shape",
        "Reshape",
        "ai.onnx",
        "ai.onnx.ml",
        "local",
        "f0",
        "f1",
        "x",
        "y",
        "w",
    ),
    *("value", "value_int", "value_ints", "value_float", "value_floats", "value_string", "sparse_value"),
    *("location", "offset", "length", "data", "model.onnx", "0", "1", "4096"),
]
_SMALL = """
    g (float[n, 4] x, int64 trips) => (float[?] y, string[2] s) <string[2] s = {"a", "b"}, float[0] none = {}> {
        shape = Constant<value_ints = [-1]>()
        one = Constant<value_float = 1.0>()
        size = Shape(x)
        filled = ConstantOfShape<value = float[1] {2}>(size)
        sum = Sum(x, one, filled, w, outside)
        last = Loop(trips, , sum) <body = b (int64 i, bool c, float[n, 4] v) => (bool d, float[n, 4] u) {
            d = Identity(c)
            u = Neg(v)
        }>
        y = Reshape(last, shape)
    }"""


@dataclass
class Part:
    number: int
    wire_type: int
    value: "int | bytes | list[Part]"
    kind: object = None
    """The descriptor of its message, if it is one."""

    def copy(self):
        value = [each.copy() for each in self.value] if self.kind else self.value
        return Part(self.number, self.wire_type, value, self.kind)

    def encoded(self):
        if self.wire_type == 0:
            return varint_field(self.number, self.value % 2**64)
        if self.wire_type == 2:
            return bytes_field(self.number, self.content())
        return self._fixed()

    def content(self):
        return b"".join(each.encoded() for each in self.value) if self.kind else self.value

    def walk(self):
        for each in self.value if self.kind else ():
            yield self, each
            yield from each.walk()

    def _fixed(self):
        tag = varint_field(self.number, 0)[:-1]
        return bytes([tag[0] | self.wire_type]) + tag[1:] + self.value


def tree_of(content, kind=onnx.ModelProto.DESCRIPTOR, number=0):
    parts = []
    for field in fields(content, 0, len(content)):
        inner, value = kind.fields_by_number[field.number].message_type, content[field.payload : field.end]
        value = read_varint(value, 0)[0] if field.wire_type == 0 else value
        parts.append(
            tree_of(value, inner, field.number) if inner else Part(field.number, field.wire_type, value)
        )
    return Part(number, 2, parts, kind)


class Models:
    def __init__(self, folder):
        self._path = folder / "model.onnx"
        (folder / "data").write_bytes(np.arange(2000, dtype=np.float32).tobytes())
        small = parse(_SMALL)
        outside = onnx.TensorProto(name="outside", data_type=1, dims=[300, 1, 4], data_location=1)
        for key, value in {"location": "data", "offset": "16", "length": "4800"}.items():
            outside.external_data.add(key=key, value=value)
        small.graph.initializer.extend([outside, typed(np.ones((300, 1, 4), np.float32), "w")])
        sparse = onnx.helper.make_sparse_tensor(
            from_array(np.int8([1])), from_array(np.int64([[1, 2]])), [2, 3]
        )
        small.graph.node.append(onnx.helper.make_node("Constant", [], ["sparse"], sparse_value=sparse))
        body = f"y = CALLEE<b = d () => (y) {{ {BOTH_BRANCHES} }}>(x)"
        passing = chain(1, body, BOTH_BRANCHES, "<b>", "<b = d () => (z) { z = Not(x) }>")
        self._sound = [each.SerializeToString() for each in (small, fine_tune(0)[0], chain(3, TWICE))]
        self._trees = [tree_of(each) for each in (*self._sound, self._sound[0], passing.SerializeToString())]
        self._spare = [part for tree in self._trees for _, part in tree.walk()]

    def sound_inputs(self):
        return self._sound

    def mutant(self, chance):
        if chance.random() < 0.1:
            return changed_bytes(chance, chance.choice(self._sound))
        tree = chance.choice(self._trees).copy()
        for _ in some(chance):
            if 0 < len(places := list(tree.walk())) < 5000:
                self._change(chance, *chance.choice(places))
        return tree.content()

    def _change(self, chance, holder, part):
        place = next(index for index, each in enumerate(holder.value) if each is part)
        text = chance.choice(_WORDS if chance.random() < 0.7 else TEXTS).encode()
        match chance.randrange(11):
            case 0:
                del holder.value[place]
            case 1:
                holder.value[place:place] = [part.copy() for _ in range(chance.choice((1, 1, 1, 70)))]
            case 2:
                part.number = chance.choice(holder.kind.fields).number
            case 3:
                holder.value[place] = Part(
                    part.number, *chance.choice([(0, 1), (1, bytes(8)), (5, bytes(4))])
                )
            case 4 | 5:  # A field that the message may have, whether or not it has it.
                field = chance.choice(holder.kind.fields)
                fitting = [each for each in self._spare if each.kind is field.message_type]
                added = chance.choice(fitting or self._spare).copy()
                holder.value.insert(place, Part(field.number, added.wire_type, added.value, added.kind))
            case 6 if part.kind is onnx.NodeProto.DESCRIPTOR:
                for _ in range(chance.choice((1, 2, 24, 26))):
                    graph = Part(6, 2, [Part(1, 2, part.value, part.kind)], onnx.GraphProto.DESCRIPTOR)
                    held = [Part(1, 2, b"then_branch"), graph, Part(20, 0, 5)]
                    part.value = [Part(4, 2, b"If"), Part(5, 2, held, onnx.AttributeProto.DESCRIPTOR)]
            case _ if part.kind:
                chance.shuffle(part.value)
            case _ if part.wire_type == 0:
                part.value = chance.choice(NUMBERS)
            case _ if part.wire_type == 2:
                part.value = text if chance.random() < 0.6 else changed_bytes(chance, part.value)

    def read(self, content):
        self._path.write_bytes(content)
        skeleton = read_skeleton(Source.find(str(self._path)))
        for tensor in skeleton.weights:
            lengths = [len(chunk) for chunk in itertools.islice(tensor.chunks(), 3)]
            assert len(lengths) == 3 or sum(lengths) == tensor.length
        model, _ = load_graph(skeleton, PassRunner(), upgrade=False)
        _require_onnxs_own_reading(content, model.graph.initializers)
        return True


def _require_onnxs_own_reading(content, initializers):
    stored = []
    with contextlib.suppress(DecodeError):  # It may object to a part that the skeleton leaves out.
        graph = onnx.load_from_string(content).graph
        stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        names = [tensor.name for tensor in stored]
        stored = [tensor for tensor in graph.initializer if names.count(tensor.name) == 1]
    for tensor in stored:
        if tensor.name in initializers and tensor.data_type != tensor.STRING and not tensor.data_location:
            try:
                expected = to_array(tensor)
            except (ValueError, TypeError, KeyError):
                continue
            assert initializers[tensor.name].const_value.numpy().tobytes() == expected.tobytes(), tensor.name
