"""The project is described in pyproject.toml. On an old Python, pip alone would blame a dependency."""

import sys

from setuptools import setup

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "ranklaunch needs Python 3.10 to 3.12, for which MindSpore has wheels. Install it into such an "
        "environment; the ranks may still use Python 3.9, through `python` in the spec."
    )
setup()
