"""Ranks forked from a process that has already imported MindSpore. Start reading at `standby`."""
