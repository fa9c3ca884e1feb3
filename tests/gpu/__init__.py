"""Runs compiled code on a GPU, in two halves, since a machine with a GPU may have no compiler and no network.

python -m tests.gpu cuda-sm_80 build/cuda    # Anywhere: builds a folder that holds all that the second half needs.
python3 build/cuda/run.py                    # On the machine with the GPU.
"""
