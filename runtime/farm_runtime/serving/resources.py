"""What the variants of one session share: weights, threads, working memory and fallback steps."""

from dataclasses import dataclass, field

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.engines.cores import allowed_cpus, default_threads
from farm_runtime.engines.device import open_device
from farm_runtime.engines.iree_module import LoadedModule, Packed
from farm_runtime.engines.weights import Weights
from farm_runtime.errors import FarmError
from farm_runtime.forks import ProcessLocal, cached_property
from farm_runtime.serving.fallback import FallbackRunner
from farm_runtime.serving.lane import Lanes


@dataclass
class _Loaded:
    threads: int
    modules: dict[str | None, LoadedModule] = field(default_factory=dict)
    lanes: Lanes = field(default_factory=Lanes)


class Resources:
    """A forked child loads the code again, on threads of its own, and goes on using its parent's packed weights."""

    def __init__(self, files: BundleFiles, threads: int | None = None, seed: int | None = None) -> None:
        self.files, self.seed = files, seed
        self._weights = ProcessLocal(lambda: Weights.mapped(files.weights_path))
        self.fallback = FallbackRunner(files, self._weights.get, self.threads, seed)
        self._packed: Packed = {}
        self._loaded = ProcessLocal(lambda: _Loaded(_count(threads)))

    def lanes(self) -> Lanes:
        return self._loaded.get().lanes

    def threads(self) -> int:
        return self._loaded.get().threads

    @cached_property
    def single_threaded(self) -> "Resources":
        """For calls that compute on their own thread. They share the packed weights, so load a module here first."""
        twin = Resources(self.files, 1, self.seed)
        twin._weights, twin._packed = self._weights, self._packed
        return twin

    def module(self, variant: Variant) -> LoadedModule:
        loaded = self._loaded.get()
        if variant.module not in loaded.modules:
            with self._loaded.lock():
                if variant.module not in loaded.modules:
                    loaded.modules[variant.module] = self._load(variant)
        return loaded.modules[variant.module]

    def _load(self, variant: Variant) -> LoadedModule:
        code = self.files.module(variant)
        try:
            device = open_device(variant.target.driver, self.threads())
            return LoadedModule(device, code, self._weights.get(), self._packed)
        except (RuntimeError, ValueError, IndexError) as error:
            raise FarmError(
                f"cannot load variant {variant}, built for IREE {variant.runtime}: {first_line(error)}"
            ) from None


def first_line(error: Exception) -> str:
    return str(error).split("\n")[0].split("; while ")[0][-300:]


def _count(threads: int | None) -> int:
    """Asked in each process, since a forked child may have other cores than its parent."""
    return min(threads, len(allowed_cpus())) if threads else default_threads()
