"""The host's side of a kernel: the executable that holds it, its launch, and memory for its results."""

from collections.abc import Iterable, Sequence

from workers.iree_backend.mlir.listing import Listing, Typed, assigned, names_of, signature, types_of

DEVICE_LOCAL, TRANSFER_AND_STORAGE = 48, 3075
"""A CPU's allocator adds all other uses, so one kind of buffer serves every request."""
BINDING = "!stream.binding"
"""The type in which a kernel gets each tensor."""
WORKGROUP = "stream.dispatch.workgroup.id[0] : index"


def executable(name: str, exports: Iterable[str], functions: Iterable[str]) -> str:
    return "\n".join(
        [f"stream.executable private @{name} {{", *exports, "builtin.module {", *functions, "}\n}"]
    )


def export(kernel: str, workload: Typed, counting: Listing, count: str) -> str:
    """`counting` works out the `count` of workgroups from the workload. They lie along the first axis."""
    one = counting.hoisted("arith.constant 1 : index")
    return (
        f"stream.executable.export public @{kernel} workgroups({signature(workload)}) -> (index, index, index) {{\n"
        f"{counting.text}\nstream.return {count}, {one}, {one} : index, index, index\n}}"
    )


def sized(kind: str, dims: Sequence[str]) -> str:
    """A tensor's type with the values of its dynamic dims, as a dispatch wants it."""
    return f"{kind}{{{', '.join(dims)}}}" if dims else kind


def dispatch(
    block: Listing, kernel: str, workload: Sequence[str], operands: Typed, results: Typed
) -> list[str]:
    """`kernel` is `@executable::@name`. A result with a name is made in that tensor's memory."""
    arguments = [*operands, *((storage, kind) for storage, kind in results if storage)]
    gives = ", ".join(f"{storage} as {kind}" if storage else kind for storage, kind in results)
    launch = f"{kernel}[{', '.join(workload)}]" if workload else kernel
    call = f"flow.dispatch {launch}({names_of(arguments)})"
    names = [block.name() for _ in results]
    block.line(assigned(names, f"{call} : ({types_of(arguments)}) -> ({gives})"))
    return names


def own_buffer(block: Listing, length: str, kind: str, mark: str = "") -> str:
    """A tensor of `length` bytes in an allocation of its own. IREE would lay a result in one with others.

    `mark` becomes the allocation's location, by which relocation can find it.
    """
    first, anywhere, types, usage = (
        block.hoisted(f"arith.constant {number}")
        for number in ("0 : index", "-1 : i64", f"{DEVICE_LOCAL} : i32", f"{TRANSFER_AND_STORAGE} : i32")
    )
    device = block.pure(f"hal.devices.get {first} : !hal.device")
    allocator = block.pure(f"hal.device.allocator<{device} : !hal.device> : !hal.allocator")
    buffer, location = block.name(), f'loc("{mark}")' if mark else block.location
    block.verbatim(
        f"{buffer} = hal.allocator.allocate<{allocator} : !hal.allocator> affinity({anywhere}) type({types})"
        f" usage({usage}) : !hal.buffer{{{length}}} {location}"
    )
    return block.add(f"hal.tensor.import consume {buffer} : !hal.buffer -> {kind}")
