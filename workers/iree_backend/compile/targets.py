"""The flags that choose a device, and the Target that they come to."""

from collections.abc import Sequence
from dataclasses import dataclass

from farm_runtime.bundle.target import Target
from farm_runtime.cpus.features import without_harmless
from farm_runtime.engines import machine
from farm_runtime.errors import UsageError
from workers.iree_backend.compile.probe import describe_device
from workers.iree_backend.mlir.tools import CPU_DEVICE_FLAGS

_TRIPLE = "--iree-llvmcpu-target-triple"
_CPU = "--iree-llvmcpu-target-cpu"
_FEATURES = "--iree-llvmcpu-target-cpu-features"
_CHIP_FLAGS = {"cuda": "--iree-cuda-target", "hip": "--iree-rocm-target", "vulkan": "--iree-vulkan-target"}
_VULKAN_BASELINE = "vp_android_baseline_2022"
_ALL_TYPES = (
    "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle|arithmetic,"
    " dot = dp4xi8toi32"
)


def _device(driver: str, backend: str, chip: str, features: str, abilities: str, *settings: str) -> str:
    described = f'#iree_gpu.target<arch = "{chip}", features = "{features}", wgp = <{abilities}>>'
    listed = ", ".join([f"iree_codegen.target_info = {described}", *settings])
    return f'#hal.device.target<"{driver}", [#hal.executable.target<{backend}, {{{listed}}}>]> : !hal.device'


def _after_ampere(chip: str, ptx: int) -> str:
    """Ampere's matrix instructions are the last that IREE knows and these chips have."""
    abilities = (
        f"{_ALL_TYPES}, mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F16_16x8x16_F16>,"
        " <NV_MMA_SYNC_F32_16x8x16_BF16>, <NV_WMMA_F32_16x16x16_F16>, <NV_WMMA_F16_16x16x16_F16>],"
        " subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,"
        " max_workgroup_memory_bytes = 232448, max_workgroup_counts = [2147483647, 65535, 65535]"
    )
    return _device("cuda", '"cuda", "cuda-nvptx-fb"', chip, f"+ptx{ptx}", abilities)


_UNKNOWN_TO_IREE = {
    "cuda-sm_90": _after_ampere("sm_90", ptx=78),
    "cuda-sm_100": _after_ampere("sm_100", ptx=86),
    "hip-gfx1030": _device(
        "hip",
        '"rocm", "rocm-hsaco-fb"',
        "gfx1030",
        "",
        f"{_ALL_TYPES}, subgroup_size_choices = [32, 64], max_workgroup_sizes = [1024, 1024, 1024],"
        " max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = 65536,"
        " max_workgroup_counts = [2147483647, 2147483647, 2147483647]",
        'abi = "hip"',
        "iree.encoding.resolver = #iree_gpu.gpu_encoding_resolver<>",
        'ukernels = "none"',
    ),
    # IREE's baseline, plus the types of ONNX models' ids, masks and weights. A kernel asks only for those that it uses.
    "vulkan": _device(
        "vulkan",
        '"vulkan-spirv", "vulkan-spirv-fb"',
        _VULKAN_BASELINE,
        "spirv:v1.3,cap:Shader",
        "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none,"
        " subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128,"
        " max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]",
    ),
}


@dataclass(frozen=True)
class HostCpu:
    """All three are LLVM's names."""

    architecture: str
    name: str
    features: tuple[str, ...]


def gpu_target(name: str) -> Target:
    driver, _, chip = name.partition("-")
    if described := _UNKNOWN_TO_IREE.get(name):
        # Unless it is given a name, IREE names the device's global after all this text.
        return Target(name=name, driver=driver, flags=(f"--iree-hal-target-device=gpu={described}",))
    chip = _VULKAN_BASELINE if name == "vulkan-baseline" else chip
    flags = (f"--iree-hal-target-device={driver}", f"{_CHIP_FLAGS[driver]}={chip}")
    return Target(name=name, driver=driver, flags=flags)


def cpu_target(name: str, architecture: str, cpu: str, *more_flags: str) -> Target:
    triple = f"{_TRIPLE}={architecture}-unknown-linux-gnu"
    return _described(name, (*CPU_DEVICE_FLAGS, triple, f"{_CPU}={cpu}", *more_flags))


def _described(name: str, flags: tuple[str, ...], *, trial: bool = False) -> Target:
    device = describe_device(flags, trial=trial)
    return Target(
        name=name,
        driver="local-task",
        flags=flags,
        architecture=machine.architecture_named(device.architecture),
        cpu=device.cpu,
        features=device.features,
    )


def host_cpu() -> HostCpu:
    """What IREE means by "host" here. Raises ProbeError without the compiler."""
    device = describe_device(
        [*CPU_DEVICE_FLAGS, "--iree-llvmcpu-target-cpu=host"], machine=machine.machine_identity()
    )
    return HostCpu(machine.architecture_named(device.architecture), device.cpu, device.features)


def host_target() -> Target:
    """The CPU's model, and only the differences from it that can change the code.

    So two machines of one model share their keys, whatever system features a hypervisor hides from one.
    """
    cpu = host_cpu()
    model = cpu_target("host", cpu.architecture, cpu.name)
    usual = without_harmless(cpu.architecture, model.features)
    # A session would refuse code that needs what it cannot confirm.
    usable = without_harmless(cpu.architecture, cpu.features) & machine.confirmed_features()
    # Removals come last: adding a feature also adds those that it builds on.
    changes = [f"+{added}" for added in sorted(usable - usual)] + [
        f"-{gone}" for gone in sorted(usual - usable)
    ]
    if not changes:
        return model
    return cpu_target("host", cpu.architecture, cpu.name, f"{_FEATURES}={','.join(changes)}")


def custom_target(name: str, flags: Sequence[str]) -> Target:
    for flag in flags:
        # A flag file's content would be in no key, and on no worker.
        if not flag.startswith("--iree-"):
            raise UsageError(f'target "{name}": write each flag as --iree-NAME=VALUE, not "{flag}"')
    values = _by_flag(flags)
    if "host" in (values.get(_CPU), values.get(_FEATURES)):
        flags = _with_host_resolved(name, flags)

    device = describe_device(flags)
    if device.kind in _CHIP_FLAGS:
        describe_device(flags, trial=True)
        return Target(name=name, driver=device.kind, flags=tuple(flags))
    if device.backend != "llvm-cpu":
        raise UsageError(
            f'target "{name}": the back end must be llvm-cpu, CUDA, HIP or Vulkan, not {device.backend}'
        )
    if _TRIPLE not in _by_flag(flags):
        # Left out, it would be that of whichever worker compiles.
        flags = [*flags, f"{_TRIPLE}={machine.host_architecture()}-unknown-linux-gnu"]
    return _described(name, tuple(flags), trial=True)


def _with_host_resolved(name: str, flags: Sequence[str]) -> list[str]:
    given, host = _by_flag(flags), host_target()
    architecture = machine.architecture_named(given.get(_TRIPLE, host.architecture).partition("-")[0])
    if architecture != host.architecture or given.get(_CPU, "host") != "host":
        raise UsageError(f'target "{name}": "host" cannot be combined with another CPU or architecture')
    features = [_by_flag(host.flags).get(_FEATURES, ""), *given.get(_FEATURES, "").split(",")]
    listed = ",".join(entry for entry in features if entry not in ("", "host"))
    others = [flag for flag in flags if flag.partition("=")[0] not in (_CPU, _FEATURES)]
    return [*others, f"{_CPU}={host.cpu}", *([f"{_FEATURES}={listed}"] if listed else [])]


def _by_flag(flags: Sequence[str]) -> dict[str, str]:
    return {name: value for name, _, value in (flag.partition("=") for flag in flags)}
