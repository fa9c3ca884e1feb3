"""What the process that runs compiled code does. It imports little, since each crash starts it again."""

import signal

from farm_runtime.engines.iree_module import LoneShard

_SECONDS = 300


def run_module(driver, path, weights, runs, types):
    signal.alarm(_SECONDS)  # Code that never ends is then a crash.
    shard = LoneShard(driver, path.read_bytes(), weights)
    results = [shard.run(inputs, types) for inputs in runs]
    signal.alarm(0)
    return results
