"""The run folder. This package owns every path in it, and its format version. Start reading at `run`."""
