"""The built-in recipes, a folder each, listed in `catalog.py`.

The launcher imports the catalog and each `params.py`: those and every `__init__.py` must not import
MindSpore or NumPy.
"""
