"""Runs a batch: each job is read, planned, compiled, linked and written.

A build with nothing changed takes about half a second, most of it for imports. So what only some builds need is
imported where it is used: numpy, onnx and the passes (340 ms) for a plan that is not cached, onnxruntime and the
comparisons (110 ms) for samples, and about 20 ms each for shared lengths, timing and models that have no file.
"""
