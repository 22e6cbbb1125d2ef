"""Saving and restoring a training, for recipes, for unchanged `Model.train` scripts and for `job.steps`.

All three use `schedule` (when), `saver` (in the background) and `parameters` (MindSpore's tensors). For the
two kinds of script, start reading at `training.py`.
"""
