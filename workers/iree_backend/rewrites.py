"""Exact rewrites of ops that IREE refuses or gets wrong into ops that it handles."""

import onnx_ir as ir

from passes.shapes import ShapeAnalysis


def rewrite_for_iree(model: ir.Model, shapes: ShapeAnalysis) -> None:
    for number, node in enumerate(model.graph.all_nodes()):
        while len(node.outputs) > 1 and not node.outputs[-1].name:
            node.resize_outputs(len(node.outputs) - 1)
        for index, output in enumerate(node.outputs):
            output.name = output.name or f"skipped{number}_{index}"
