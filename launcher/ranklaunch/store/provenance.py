"""Where a run came from: its git commit, the changes beside that, a copy of its code, its ranks' packages."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import subprocess
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ranklaunch.spec import secret_names
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.secrets import Secrets
from ranklaunch.store import workdir
from ranklaunch.store.durable import replace_file
from ranklaunch.store.run import RunFolder

_LARGEST_FILE, _LARGEST_COPY = 1 << 20, 64 << 20
_GIT_SECONDS = 10
LIST_PACKAGES = (
    "import importlib.metadata as m, json; "
    "print('\\n' + json.dumps({d.metadata['Name']: d.version for d in list(m.distributions())[::-1]}))"
)


def record(run: RunFolder, spec: JobSpec, code: Collection[str]) -> list[str]:
    """`code` names the files to copy. Returns those that were too large."""
    folder, is_private = Path(spec.workdir), workdir.private_files(spec)
    secrets = Secrets.of(spec)
    secrets.add_from(dict(os.environ) | workdir.private_variables(folder))

    def masked(data: bytes, is_python: bool) -> bytes:
        text = os.fsdecode(data)
        for name, value in secret_names.in_file(text, is_python):
            secrets.add_from({name: value})
        return os.fsencode(secrets.hide_in_yaml(text))

    run.provenance.mkdir(exist_ok=True)
    left_out, room = [], _LARGEST_COPY
    with tarfile.open(run.provenance / "code.tar.gz", "w:gz", compresslevel=1) as archive:
        for name in (name for name in code if (folder / name).is_file() and not is_private(folder / name)):
            if (size := (folder / name).stat().st_size) > min(room, _LARGEST_FILE):
                left_out.append(name)
                continue
            member, room = tarfile.TarInfo(name), room - size
            data = masked((folder / name).read_bytes(), name.endswith(".py"))
            member.size, member.mtime = len(data), (folder / name).stat().st_mtime
            archive.addfile(member, io.BytesIO(data))
    commit = (_git(folder, "rev-parse", "--verify", "HEAD") or b"").decode().strip() or None
    changed = commit and _git(folder, "diff", "HEAD", "--name-only", "--relative", "-z")
    # A file that is new to git is in the copy, and the run's own folder must not count as a change.
    new = (_git(folder, "ls-files", "--others", "--exclude-standard", "-z") if commit else None) or b""
    has_new_code = not {*map(os.fsdecode, new.split(b"\0"))}.isdisjoint(code)
    if changed:
        shown = [
            name for name in map(os.fsdecode, changed.split(b"\0")) if name and not is_private(folder / name)
        ]
        diffs = (masked(one, one.partition(b"\n")[0].endswith(b".py")) for one in _diffs(folder, shown))
        (run.provenance / "uncommitted.diff").write_bytes(b"".join(diffs))
    note(run, git_commit=commit, git_dirty=bool(changed or has_new_code) if commit else None, packages=None)
    return left_out


def note(run: RunFolder, **facts: Any) -> None:
    run.provenance.mkdir(exist_ok=True)
    replace_file(
        run.provenance / "facts.json", json.dumps(run.provenance_facts() | facts, indent=1), sync=False
    )


def packages_in(output: str) -> dict[str, str] | None:
    """Of what `LIST_PACKAGES` has printed."""
    for line in reversed(re.findall(r'^\{".*\}$', output, re.M)):  # a start-up hook may print too
        with contextlib.suppress(ValueError):
            return {name: str(version) for name, version in sorted(json.loads(line).items())}
    return None


def _diffs(folder: Path, names: list[str]) -> Iterator[bytes]:
    for start in range(0, len(names), 200):
        options = ("--no-color", "--no-ext-diff", "--no-textconv", "--relative")
        diff = _git(
            folder, "--literal-pathspecs", "diff", *options, "HEAD", "--", *names[start : start + 200]
        )
        yield from (
            one for one in re.split(rb"(?m)^(?=diff --git )", diff or b"") if len(one) <= _LARGEST_FILE
        )


def _git(folder: Path, *words: str) -> bytes | None:
    try:
        argv = ["git", "--no-optional-locks", "-C", str(folder), *words]
        return subprocess.run(argv, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None
