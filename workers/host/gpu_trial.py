"""A program that runs a module on a GPU, through the runtime's engine, and fails unless it doubles its input.

python -m workers.host.gpu_trial DRIVER < MODULE
"""

import sys

import numpy as np

from farm_runtime.engines.iree_module import LoneShard

if __name__ == "__main__":
    given = np.array([1, 2, 3, 5], np.float32)
    (doubled,) = LoneShard(sys.argv[1], sys.stdin.buffer.read(), []).run([given], [given.dtype])
    sys.exit(None if np.array_equal(doubled, 2 * given) else f"twice {given} came out as {doubled}")
