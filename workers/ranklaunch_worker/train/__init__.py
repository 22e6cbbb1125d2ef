"""The one trainer. Start reading at `loop.py`.

The launcher imports `params` to check a job, so this file must not import MindSpore or NumPy.
"""
