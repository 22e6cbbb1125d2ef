"""A job launcher for distributed MindSpore training."""

__version__ = "0.1.0"
