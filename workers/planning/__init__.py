"""From a model's graph to the plan of one variant: clusters, their code, and what falls back.

planner.py has the steps in order. onnxruntime is imported only where a node needs it, which spares most plans 40 ms.
"""
