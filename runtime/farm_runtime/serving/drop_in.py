"""onnxruntime's constructor for a session, so that code written for it takes a bundle."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.model_facts import ModelFacts
from farm_runtime.engines.device import CPU
from farm_runtime.errors import UsageError
from farm_runtime.forks import cached_property, holding_off_forks
from farm_runtime.serving.choice import by_preference, why_not_here
from farm_runtime.serving.session import Session

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_DRIVERS = {
    "CPUExecutionProvider": CPU,
    "CUDAExecutionProvider": "cuda",
    "ROCMExecutionProvider": "hip",
    "VulkanExecutionProvider": "vulkan",
}
_REFUSED_OPTIONS = {
    "enable_profiling": "`farm profile` says where a call's time goes",
    "optimized_model_filepath": "a bundle is already the optimised model",
}
"""The other fields only tune how onnxruntime gets the same results, or what it logs."""
_REFUSED_ENTRIES = (
    "ep.context_enable",
    "session.disable_cpu_ep_fallback",
    "session.intra_op_thread_affinities",
    "session.model_external_initializers_file_folder_path",
    "session.optimized_model_external_initializers_file_name",
)
_HARMLESS_PROVIDER_OPTIONS = ("arena_extend_strategy", "enable_cpu_mem_arena", "use_arena")
_HARMLESS_KEYWORDS = ("disabled_optimizers", "enable_fallback")


class UnsupportedError(UsageError, AttributeError):
    """Also an AttributeError, so that code which probes with `hasattr` takes its other way."""


class InferenceSession(Session):
    """Takes a bundle's folder where onnxruntime takes a model's file. What it cannot honour, it refuses by name."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | None = None,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        bundle: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        if bundle is not None and path_or_bytes is not None:
            raise UsageError("path_or_bytes and bundle are two names for one argument; give only one")
        bundle = path_or_bytes if bundle is None else bundle
        if not isinstance(bundle, str | os.PathLike):
            raise UsageError(
                f"expected the path of a bundle that `farm build` wrote, got {type(bundle).__name__}"
            )
        for name in keywords.keys() - _HARMLESS_KEYWORDS:
            _refuse(f"the argument {name}")
        self._options = SimpleNamespace(intra_op_num_threads=0) if sess_options is None else sess_options
        _check_options(self._options)
        self._files = BundleFiles(Path(bundle).expanduser())
        _check_weights(self._options, self._files.index.model)
        self._model_path = os.fspath(bundle)  # Libraries read onnxruntime's attribute of this name.
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """In order of preference. One that the bundle or the machine lacks is passed over, with a warning."""
        variants = by_preference(self._files.index.variants)
        if providers:
            asked = _with_options(providers, provider_options)
            by_name = {name: [v for v in variants if v.target.driver == _DRIVERS.get(name)] for name in asked}
            usable = [
                name for name in asked if any(why_not_here(variant) is None for variant in by_name[name])
            ]
            if lacking := [name for name in asked if name not in usable]:
                targets = ", ".join(dict.fromkeys(variant.target.name for variant in variants))
                cause = f"no variant of the bundle runs on it here (its targets are {targets})"
                if not usable:
                    _refuse(" or ".join(lacking), cause)
                warnings.warn(f"passing over {', '.join(lacking)}: {cause}", stacklevel=3)
            for name in usable:
                _check_provider_options(name, asked[name])
            variants = [variant for name in usable for variant in by_name[name]]
        self._open(self._files, variants, self._options.intra_op_num_threads)

    def get_providers(self) -> list[str]:
        names = {driver: name for name, driver in _DRIVERS.items()}
        drivers = (each.target.driver for number, each in enumerate(self._variants) if self._can_run(number))
        return [names.get(driver, driver) for driver in dict.fromkeys(drivers)]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._options

    def disable_fallback(self) -> None:
        """In onnxruntime, this stops a failed call from being tried on another provider. Here it never is."""

    def enable_fallback(self) -> None:
        _refuse("enable_fallback", "a failed call is never tried again on another provider")

    @cached_property
    def _sess(self) -> Any:
        """Lets `onnxruntime.IOBinding(session)` be made, as optimum does even when it binds nothing.

        Such a binding is of no use: `run_with_iobinding` refuses it.
        """
        with holding_off_forks():
            from farm_runtime.engines.unreadable_options import bare_session

            return bare_session()._sess

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise UnsupportedError(f"an InferenceSession of a bundle has no {name}")


def _check_options(options: Any) -> None:
    if not hasattr(options, "intra_op_num_threads"):
        raise UsageError(f"expected sess_options as a SessionOptions, got a {type(options).__name__}")
    for name, instead in _REFUSED_OPTIONS.items():
        if getattr(options, name, None):
            _refuse(f"SessionOptions.{name}", instead)
    if hasattr(options, "has_providers") and options.has_providers():
        _refuse("SessionOptions.add_provider", "name the providers in `providers`")
    for key in _REFUSED_ENTRIES if hasattr(options, "get_session_config_entry") else ():
        try:
            value = options.get_session_config_entry(key)
        except RuntimeError:  # It is not set.
            continue
        if value != "0":
            _refuse(f"the session's config entry {key}")


def _check_weights(options: Any, facts: ModelFacts | None) -> None:
    if hasattr(options, "add_initializer"):
        with holding_off_forks():
            from farm_runtime.engines.unreadable_options import weights_in_session_options

        if cause := weights_in_session_options(options, facts.weight_names if facts else ()):
            _refuse(f"SessionOptions.{cause}", "build it from a model that has the weights which you want")


def _with_options(
    providers: Providers, options: Sequence[Mapping[str, Any]] | None
) -> dict[str, Mapping[str, Any]]:
    if isinstance(providers, str):
        raise UsageError(f'expected providers in a list, as ["{providers}"]')
    if options and len(options) != len(providers):
        raise UsageError(
            f"expected provider_options for each of {len(providers)} providers, got {len(options)}"
        )
    pairs = zip(providers, options or [{}] * len(providers), strict=True)
    return dict((each, own) if isinstance(each, str) else each for each, own in pairs)


def _check_provider_options(provider: str, options: Mapping[str, Any] | None) -> None:
    for name, value in (options or {}).items():
        if name not in _HARMLESS_PROVIDER_OPTIONS and (name, str(value)) != ("device_id", "0"):
            _refuse(f"{provider}'s option {name}={value}")


def _refuse(what: str, why: str = "") -> NoReturn:
    raise UsageError(f"a bundle cannot honour {what}{why and ': '}{why}")
