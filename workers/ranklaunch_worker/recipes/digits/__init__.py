"""A small fully connected net on handwritten digits: the quick start."""
