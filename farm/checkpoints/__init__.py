"""Makes an ONNX model of a transformers checkpoint: a folder or repository with a config and safetensors files.

checkpoint.py   Reads one, without torch.
sentences.py    Reads its sentence-transformers modules.
graph.py        An exported graph, which says where in a checkpoint each of its weights is.
exporting.py    Runs the exporter, and gives the key under which its graph is cached.
finding.py      Does both for a command that is no build.
tracing.py      Finds the weights' places, with a decoy of the checkpoint.
pytorch/        The exporter's process, which alone imports torch.
"""
