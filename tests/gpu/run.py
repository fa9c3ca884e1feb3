"""Runs each bundle in this folder on this machine's GPU, and compares its results with the right ones.

It needs only Python, and fails if there is no GPU: python3 run.py [NAME...]
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TIME_LIMIT_SECONDS = 120


def unpack_and_run(contents, names):
    """In a Python that sees nothing but the folder's own packages, so onnxruntime cannot answer for the GPU."""
    python = "{}.{}".format(*sys.version_info)
    if python not in contents["pythons"] or platform.machine() != contents["machine"]:
        sys.exit(
            f"this folder is for Python {', '.join(contents['pythons'])} on {contents['machine']},"
            f" and this is Python {python} on {platform.machine()}"
        )
    with tempfile.TemporaryDirectory() as site, zipfile.ZipFile(HERE / "wheels.zip") as wheels:
        wheels.extractall(site)
        variables = {"PYTHONPATH": site, "OPENBLAS_NUM_THREADS": "1"}
        if contents["driver"] == "cuda":
            variables |= finding_cuda(Path(site))
        command = [sys.executable, "-S", "-u", __file__, "--unpacked", *names]
        return subprocess.run(command, env={**os.environ, **variables}).returncode


def finding_cuda(folder):
    """IREE asks for `libcuda.so`, and some containers have the driver only as `libcuda.so.1`."""
    with contextlib.suppress(OSError, StopIteration):
        ctypes.CDLL("libcuda.so.1")
        mapped = Path("/proc/self/maps").read_text().split()
        (folder / "libcuda.so").symlink_to(next(path for path in mapped if "/libcuda.so" in path))
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [os.getenv("LD_LIBRARY_PATH"), str(folder)]))}


def run_all(contents, names):
    import farm_runtime.serving.session  # noqa: F401  (Once, for all the children.)

    if trouble := in_child(name_devices, contents["driver"]):
        sys.exit(f"FAILED: this machine has no {contents['driver']} device: {trouble}")
    right = 0
    for name in names:
        trouble = in_child(run_case, name)
        print(f"FAILED {name}: {trouble}" if trouble else f"ok     {name}")
        right += not trouble
    print(f"{right} of {len(names)} bundles for {contents['target']} gave the right answers")
    return 0 if 0 < right == len(names) else 1


def in_child(work, argument):
    """What went wrong, if anything. After one fault, a GPU's driver may refuse all else that its process asks."""
    forking = multiprocessing.get_context("fork")
    troubles, telling = forking.Pipe(duplex=False)

    def tell():
        try:
            telling.send(work(argument))
        except Exception as error:
            telling.send(f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}")

    child = forking.Process(target=tell)
    child.start()
    telling.close()
    try:
        return troubles.recv() if troubles.poll(TIME_LIMIT_SECONDS) else f"not done in {TIME_LIMIT_SECONDS} s"
    except EOFError:
        child.join()
        return f"its process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def name_devices(driver):
    import iree.runtime

    from farm_runtime.engines.device import open_device

    open_device(driver)
    print(
        "devices:",
        "; ".join(each["name"] for each in iree.runtime.get_driver(driver).query_available_devices()),
    )


def run_case(name):
    """Every call is made twice, since code that leaves something behind on the device is wrong only then."""
    import ml_dtypes  # noqa: F401  (Teaches NumPy the names of bfloat16 and its kin.)
    import msgpack
    import numpy as np

    import farm_runtime

    def array(dtype, shape, data):
        return np.frombuffer(data, dtype).reshape(shape).copy()

    case = msgpack.unpackb((HERE / "answers" / f"{name}.msgpack").read_bytes())
    session = farm_runtime.load(HERE / "bundles" / name)
    for feeds, answers in case["calls"] * 2:
        results = session.run(None, {key: array(*value) for key, value in feeds.items()})
        for place, (result, answer) in enumerate(zip(results, answers, strict=True)):
            if found := difference(result, array(*answer), case["rtol"], case["atol"]):
                return f"output {place} has {found}"
    return None


def difference(actual, expected, rtol, atol):
    import numpy as np

    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "iub":
        right = actual == expected
    else:
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        right = np.isclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
    if np.all(right):
        return None
    place = np.argmin(right)
    return f"{actual.flat[place]}, not {expected.flat[place]}, at {place} ({np.sum(~right)} of {right.size} differ)"


if __name__ == "__main__":
    contents, arguments = json.loads((HERE / "contents.json").read_text()), sys.argv[1:]
    if arguments[:1] == ["--unpacked"]:
        sys.exit(run_all(contents, arguments[1:] or contents["cases"]))
    sys.exit(unpack_and_run(contents, arguments))
