"""The jobs that `launch init` writes. `bundled` is a link to the checkout's jobs/, and a copy in a wheel."""

from __future__ import annotations

import difflib
import re
from itertools import takewhile
from pathlib import Path

from ranklaunch.errors import InputError

STARTER = "starter"
SCHEMA_FILE = "ranklaunch.schema.json"
_HERE = Path(__file__).parent


def spec_files() -> dict[str, Path]:
    bundled = sorted((_HERE / "bundled").glob("*.yaml"))
    return {STARTER: _HERE / STARTER / "job.yaml"} | {file.stem: file for file in bundled}


def summary(spec_file: Path) -> str:
    """The first clause of the comment that a job begins with."""
    lines = spec_file.read_text("utf-8").splitlines()
    comment = " ".join(
        line.removeprefix("#").strip() for line in takewhile(lambda line: line.startswith("#"), lines)
    )
    return re.split(r"[.,] | \(", comment + " ")[0].strip()


def files_of(name: str) -> dict[Path, bytes]:
    """By relative path: the spec, then the code that it needs."""
    from ranklaunch.spec.document import Document

    spec_file = _find(name)
    text, folder = spec_file.read_text("utf-8"), spec_file.parent
    files = {Path(spec_file.name): f"# yaml-language-server: $schema={SCHEMA_FILE}\n{text}".encode()}
    workdir = folder / Document(text, name).data.get("workdir", ".")
    if workdir != _HERE / "bundled":  # which holds only the other jobs
        files |= {file.relative_to(folder): file.read_bytes() for file in sorted(workdir.rglob("*.py"))}
    return files


def _find(name: str) -> Path:
    known = spec_files()
    stem = Path(name).name.lower().removesuffix(".yaml")  # the manual calls them jobs/NAME.yaml
    if stem not in known:
        near = difflib.get_close_matches(stem, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else "See `launch init --list`; a folder goes in --dir."
        raise InputError(f"there is no bundled job {name}. {hint}")
    return known[stem]
