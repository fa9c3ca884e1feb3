"""A random valid graph for each seed, with its feeds and onnxruntime's answers."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from tests.differential import bodies, moves, noise
from tests.differential.draft import DECIDING_SHADOWS, FEEDS, Draft, open_session, opsets

FAMILY = 20
"""So many seeds in a row share an opset and the sizes of their dims, so that their graphs fit in one model."""
_OPSETS = (9, 10, 11, 12, 13, 14, 17, 17, 18, 18, 19, 20, 21, 22)
_MOVES = moves.MOVES | bodies.MOVES
_TRIES = 40
_SHADOWS_ON_APPEAL = 100


@dataclass
class Graph:
    seed: int
    model: onnx.ModelProto
    feeds: list
    expected: dict
    """For each output and each feed: onnxruntime's answer, and then the shadows."""

    def wrong_outputs(self, feed, answers):
        """A suspect is judged again with many more shadows, since a few may all stray little by chance."""
        if not self._suspects(feed, answers):
            return {}
        again = generate(self.seed, _SHADOWS_ON_APPEAL, every_value=True)
        return {name: how for name, how in again._suspects(feed, answers).items() if name in self.expected}

    def _suspects(self, feed, answers):
        found = {}
        for name in [name for name in self.expected if name in answers]:
            actual, (expected, *shadows) = answers[name], self.expected[name][feed]
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                found[name] = (
                    f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
                )
            elif (wrong := noise.differs(actual, expected, shadows)).any():
                found[name] = f"{actual[wrong][:3].tolist()}, not {expected[wrong][:3].tolist()}"
                found[name] += (
                    f" ({wrong.sum()} of {wrong.size} elements, first at {np.argwhere(wrong)[0].tolist()})"
                )
        return found


def generate(seed, shadows=DECIDING_SHADOWS, *, every_value=False):
    """With `every_value`, each node's results are outputs too, which shows where an answer goes wrong."""
    for attempt in range(100):
        draft = _grow(seed, attempt, shadows)
        made = [result for step in draft.steps for result in step.results]
        read = {operand for step in draft.steps for operand in step.operands}
        outputs = [each for each in made if each not in read or draft.chance(0.1)]
        graph = _answered(seed, draft, outputs) if outputs else None
        if graph and _is_reproducible(graph, outputs):
            if not every_value:
                return graph
            whole = _answered(seed, draft, made)
            whole.expected |= graph.expected
            return whole
    raise AssertionError(f"seed {seed} gives no graph")


def _grow(seed, attempt, shadows):
    rng = np.random.default_rng([seed // FAMILY, 1])
    small = rng.permutation([2, 3, 4, 6, 7])
    sizes = [
        {"n": int(small[0]), "m": int(rng.choice([8, 9, 12]))},
        {"n": int(rng.choice([1, 1, 1, 5, 0])), "m": int(rng.choice([1, 5, 16]))},
        {"n": int(rng.choice([6, 20, 50, 90])), "m": int(rng.choice([20, 33, 90]))},
    ]
    draft = Draft(seed, int(rng.choice(_OPSETS)), sizes, shadows)
    draft.rng = np.random.default_rng([seed, attempt, 2])
    draft.pool.append(moves.new_input(draft))
    odds = np.array(list(_MOVES.values())) / sum(_MOVES.values())
    wanted = draft.below(8, 3)
    for _ in range(_TRIES):
        move = list(_MOVES)[draft.rng.choice(len(odds), p=odds)]
        if len(draft.pool) < wanted and (made := draft.attempt(move)):
            draft.pool.append(made)
    return draft


def _answered(seed, draft, outputs):
    read = dict.fromkeys(operand for step in draft.steps for operand in step.operands)
    inputs = [(tensor, info) for tensor, info in draft.inputs if tensor in read]
    graph = helper.make_graph(
        [node for step in draft.steps for node in step.nodes],
        f"seed_{seed}",
        [info for _, info in inputs],
        [each.info() for each in outputs],
        [each.constant for each in read if each.constant],
    )
    imports = [*opsets(draft.opset), helper.make_opsetid("local", 1)]
    model = helper.make_model(graph, opset_imports=imports, functions=draft.functions, ir_version=10)
    feeds = [{tensor.name: tensor.runs[feed][0] for tensor, _ in inputs} for feed in range(FEEDS)]
    try:
        session = open_session(model)
        answers = [session.run(None, each) for each in feeds]
    except Exception:
        return None
    expected = {
        tensor.name: [[answers[feed][place], *tensor.runs[feed][1:]] for feed in range(FEEDS)]
        for place, tensor in enumerate(outputs)
    }
    return Graph(seed, model, feeds, expected)


def _is_reproducible(graph, outputs):
    """onnxruntime must agree with itself: on the whole graph, and node by node."""
    for tensor in outputs:
        for (whole, *_), (by_node, *shadows) in zip(graph.expected[tensor.name], tensor.runs, strict=True):
            if (
                whole.shape != by_node.shape
                or noise.differs(whole, by_node, shadows[:DECIDING_SHADOWS]).any()
            ):
                return False
    return True


def packed(graphs):
    """One model that holds them side by side, since a compile costs more to start than a small graph adds."""
    model = onnx.ModelProto()
    model.CopyFrom(graphs[0].model)
    for graph in graphs[1:]:
        model.graph.MergeFrom(graph.model.graph)
        model.functions.extend(graph.model.functions)
    return model
