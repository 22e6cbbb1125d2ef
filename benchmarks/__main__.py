"""Measures the chosen groups of rows, and prints one table."""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.rows import Row, misses, table

# Each is a module here with `measure(folder: Path, rounds: int) -> list[Row]`.
GROUPS = (
    "start",
    "steps",
    "faults",
    "spares",
    "goodput",
    "checkpoint",
    "transfer",
    "resnet",
    "commands",
    "logs",
    "long_runs",
    "small_files",
    "scale",
    "release",
    "torch_jobs",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; all by default")
    parser.add_argument(
        "--rounds", type=int, default=3, help="samples of each side; more where they vary much (default: 3)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}. Choose from {', '.join(GROUPS)}.")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    rows: list[Row] = []
    for group in arguments.groups or GROUPS:
        print(f"measuring {group}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            found = importlib.import_module(f"benchmarks.{group}").measure(Path(folder), arguments.rounds)
        print(table(found), file=sys.stderr, flush=True)
        rows += found
    print(table(rows))
    print(*misses(rows), sep="\n", file=sys.stderr)


main()
