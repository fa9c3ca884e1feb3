"""What an exporter does to a decoy's tensors is done again to the real ones, from their files."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.tracing import BareModel, Tracer, UntracedError, write_decoy
from farm.model.source import Source
from farm.model.storage import content_of
from tests.farm.checkpoints.files import arrays_of, save_checkpoint

CHANGES = {
    "kept": lambda t: t["q"],
    "reshaped": lambda t: t["q"].reshape(-1, 1, len(t["q"])),
    "transposed": lambda t: t["q"].T,
    "joined": lambda t: np.concatenate([t["k"], t["q"], t["k"]]),
    "joined and transposed": lambda t: np.concatenate([t["q"], t["k"]]).T,
    "split": lambda t: t["q"][1:-1],
    "split and transposed": lambda t: t["q"][2:].T,
    "rows interleaved": lambda t: np.stack([t["q"][:2], t["k"][:2]], axis=1),
    "biases joined": lambda t: np.concatenate([t["second"], t["first"][1:]]),
    "1 added": lambda t: t["first"] + 1,
    "scalar": lambda t: t["scale"],
    "integers": lambda t: t["places"],
}
COMPUTED = {
    "scaled": lambda t: t["q"] * 2,
    "summed": lambda t: t["first"] + t["second"],
    "columns swapped": lambda t: t["q"][:, [0, 2, 1, *range(3, t["q"].shape[1])]],
    "columns cut": lambda t: t["q"][:, :2],
    "constant": lambda t: np.zeros_like(t["first"]),
}


def checkpoints(folder, seed):
    random = np.random.default_rng(seed)
    rows, width = random.integers(4, 300), random.integers(3, 300)
    dtype = (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)[seed % 4]
    shapes = {"q": (rows, width), "k": (2, width), "first": (rows,), "second": (rows,), "scale": ()}
    tensors = {
        name: np.asarray(random.standard_normal(shape)).astype(dtype) for name, shape in shapes.items()
    }
    tensors |= {"places": random.integers(9, size=(3, 4)), "empty": np.zeros((0, 3), dtype)}
    real = Checkpoint(Source.find(str(save_checkpoint(folder / "real", tensors, sharded=seed % 3 == 0))))
    return real, write_decoy(real, folder / "decoy")


@pytest.mark.parametrize("seed", range(12))
def test_a_trace_makes_of_the_real_tensors_what_the_exporter_would(tmp_path, seed):
    real, decoy = checkpoints(tmp_path, seed)
    assert decoy.identity == real.identity
    widened = {n: a if a.dtype == np.int64 else a.astype(np.float32) for n, a in arrays_of(real).items()}
    tracer = Tracer(decoy)
    for name, change in CHANGES.items():
        stored = tracer.trace(change(arrays_of(decoy))).stored_in(real)
        assert content_of(stored) == change(widened).tobytes(), name
        assert stored.length == change(widened).nbytes
    for name, change in COMPUTED.items():
        assert tracer.trace(change(arrays_of(decoy))) is None, name


def test_every_tensor_that_the_model_reads_must_be_in_a_weight(tmp_path):
    _, decoy = checkpoints(tmp_path, 1)
    tensors = arrays_of(decoy)

    def export():
        weights = {"kept": tensors["q"], "folded": tensors["first"] * tensors["second"]}
        values = [
            ir.Value(name=name, const_value=ir.tensor(each, name=name)) for name, each in weights.items()
        ]
        return ir.Model(ir.Graph([], [], nodes=[], initializers=values), ir_version=10)

    assert [
        trace.runs[0][0] for trace in BareModel(export(), decoy, {"q": tensors["q"]}).traces.values()
    ] == ["q"]
    with pytest.raises(UntracedError):
        BareModel(export(), decoy, {name: tensors[name] for name in ("q", "first")})
