"""Ops on sequences, strings and the rows of tables. None is compiled, but ONNX's inference of some needs mending."""

from dataclasses import replace

from passes.ops.record.op import BY_ONNX, NOT_COMPILED, Op, like_first
from passes.ops.record.view import NodeView, no_rule
from passes.symbolic.info import DT, Output, without_shapes

_ML = "ai.onnx.ml"


def _rows_shape(view: NodeView) -> list[Output]:
    """onnxruntime sizes these results by rules of its own, and gives a lone row another rank."""
    outputs = view.inferrer.ask_onnx(view)
    if len(view[0]) != 2:
        return [each._replace(shape=None, reason=no_rule(view.node)) for each in outputs]
    return [each if each.shape is None else each._replace(shape=[None] * len(each.shape)) for each in outputs]


def _floats_shape(view: NodeView) -> Output:
    return Output(DT.FLOAT, view.shape())


def _declaring_shape(view: NodeView) -> list[Output]:
    """ONNX's inference repeats what the attributes declare, which nothing enforces."""
    outputs = view.inferrer.ask_onnx(view)
    return (
        [each._replace(container=without_shapes(each.container)) for each in outputs]
        if view.attributes
        else outputs
    )


def _split_shape(view: NodeView) -> list[Output]:
    """The standard ignores `keepdims` beside any `split`; onnxruntime only beside a list."""
    if view.attribute("keepdims", 1) or not view.has(1) or view.input(1).shape:
        return view.inferrer.ask_onnx(view)
    data = view.input(0) if view.input(1).shape == () else replace(view.input(0), shape=None)
    return view.inferrer.ask_onnx(replace(view, inputs=[data]))


RECORDS = (
    Op("Optional SequenceMap", _declaring_shape, NOT_COMPILED),
    Op("SplitToSequence", _split_shape, NOT_COMPILED, deciding=(1,)),
    Op("SequenceAt SequenceErase", BY_ONNX, NOT_COMPILED, steering=(1,)),
    Op("StringNormalizer TfIdfVectorizer", _rows_shape, NOT_COMPILED),
    Op("ArrayFeatureExtractor FeatureVectorizer", _rows_shape, NOT_COMPILED, domain=_ML),
    Op("LinearClassifier LinearRegressor SVMClassifier SVMRegressor", _rows_shape, NOT_COMPILED, domain=_ML),
    Op("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", _rows_shape, NOT_COMPILED, domain=_ML),
    Op("Imputer", like_first, NOT_COMPILED, domain=_ML),
    Op("Normalizer Scaler", _floats_shape, NOT_COMPILED, domain=_ML),
)
