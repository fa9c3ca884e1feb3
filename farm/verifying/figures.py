"""What measuring a variant gives. None of it depends on a gate, so it stays true while the bundle does."""

from farm_runtime.records import Record


class Wanted(Record):
    """All that decides a measurement, besides the bundle, the models and the samples."""

    usual_rule: bool
    """Also hold the bundle to its source model, as `farm verify` does without gates."""


class OutputErrors(Record):
    """Each figure is that of the worst sample."""

    largest_error: float = 0.0
    tolerance: float = 0.0
    """The least T with which `numpy.allclose(ours, theirs, rtol=T, atol=T)` holds."""
    relative_error: float = 0.0
    cosine: float = 1.0
    row_cosine: float = 1.0
    mismatch: str | None = None
    """The first difference that has no size. It reads on with the name of the other model."""

    def worst_with(self, later: "OutputErrors") -> "OutputErrors":
        return OutputErrors(
            largest_error=max(self.largest_error, later.largest_error),
            tolerance=max(self.tolerance, later.tolerance),
            relative_error=max(self.relative_error, later.relative_error),
            cosine=min(self.cosine, later.cosine),
            row_cosine=min(self.row_cosine, later.row_cosine),
            mismatch=self.mismatch or later.mismatch,
        )


class Ruling(Record):
    """What the usual rule found."""

    difference: str | None = None
    first_differing_cluster: int | None = None
    allowances: tuple[str, ...] = ()
    """What it took to let the errors pass. Each reads on from the largest error."""


class ModelErrors(Record):
    """A variant against onnxruntime on one model."""

    failure: str | None = None
    """Why there are no figures."""
    outputs: dict[str, OutputErrors | None] = {}
    """All of the bundle's. None for one that the model lacks, or that never held a tensor."""
    their_outputs: tuple[str, ...] = ()
    generated_inputs: bool = False
    ruling: Ruling | None = None
    is_quantised: bool = False
    is_random: bool = False
    branches: dict[str, bool] = {}
    """Whether any input took each of the model's If branches, and Loop and Scan bodies."""
    fallback_share: float = 0.0
    """Of the time of a run, the part spent on onnxruntime."""


class Measurement(Record):
    variant: str
    host: str
    obstacle: str | None = None
    """Why that host cannot run the variant. Another may."""
    source: ModelErrors | None = None
    """Measured if there is no reference, or for the usual rule."""
    reference: ModelErrors | None = None
