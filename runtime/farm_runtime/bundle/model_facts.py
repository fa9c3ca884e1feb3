"""What a bundle remembers of its model only to tell a caller: the metadata, and the names of dims and weights."""

from typing import TYPE_CHECKING, Self

from farm_runtime.records import Record

if TYPE_CHECKING:
    from farm_runtime.bundle.protos import Message


class ModelFacts(Record):
    """The fields but the last two are those of onnxruntime's `get_modelmeta()`."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]
    dim_names: dict[str, tuple[str | None, ...]]
    """For each input and output, as the model declares them."""
    weight_names: tuple[str, ...] = ()
    """Those that onnxruntime's `add_initializer` would replace. Empty before format 3."""

    @classmethod
    def of(cls, serialised_model: bytes) -> Self:
        from farm_runtime.bundle.protos import Message  # It needs numpy, which an up-to-date build does not.

        model = Message(serialised_model)
        graph = model.message(7)
        ports = (*graph.messages(12), *graph.messages(11))
        names = {port.text(1): _dim_names(port) for port in ports}
        return cls(
            producer_name=model.text(2),
            graph_name=graph.text(2),
            domain=model.text(4),
            description=model.text(6),
            graph_description=graph.text(10),
            version=model.integer(5),
            custom_metadata_map={pair.text(1): pair.text(2) for pair in model.messages(14)},
            dim_names={port: dims for port, dims in names.items() if any(dims)},
            weight_names=tuple(tensor.text(8) for tensor in graph.messages(5)),
        )


def _dim_names(value_info: "Message") -> tuple[str | None, ...]:
    shape = value_info.message(2).message(1).message(2)
    return tuple(dim.text(2) or None for dim in shape.messages(1))
