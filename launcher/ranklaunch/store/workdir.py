"""The workdir's files: packed for other nodes, and fingerprinted to notice changed code."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from pathspec import GitIgnoreSpec

import ranklaunch
from ranklaunch import files
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.spec import secret_names
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.secrets import Secrets, secrets_of
from ranklaunch.store.paths import inside
from ranklaunch.store.run import RunFolder
from ranklaunch.text import read_text
from ranklaunch_worker.recipes import catalog

SHIPPING_LIMIT = 512 << 20
_NEVER = (".git", ".venv", "__pycache__")
_IGNORE_FILES = (".gitignore", ".launchignore")
_FILES_SEARCHED_FOR_CODE = 20_000
_YAML = (".yaml", ".yml")
_IS_A_SPEC = re.compile(r"""(^\ufeff?|[{,]\s*)["']?(run|recipe)["']? *:""", re.M)
_PRIVATE_FILE = re.compile(
    r".*\.env|\.env\.(?!example$|sample$|template$).+|\.envrc|\.netrc|\.git-credentials"
)

Rules = list[tuple[Path, GitIgnoreSpec]]


def walk(workdir: Path) -> Iterator[Path]:
    """Files and links that are not ignored, those nearer the top first."""
    repository = next(
        (parent for parent in (workdir, *workdir.parents) if (parent / ".git").exists()), workdir
    )
    rules = [
        rule
        for parent in reversed(workdir.parents)
        if parent.is_relative_to(repository)
        for rule in _rules(parent)
    ]
    # A workdir that its repository ignores as a whole was still chosen on purpose.
    queue = [(workdir, [] if _is_ignored(workdir, True, rules) else rules)]
    for folder, inherited in queue:
        rules = inherited + _rules(folder)
        for entry in sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else ():
            is_folder = entry.is_dir() and not entry.is_symlink()
            if entry.name in _NEVER or _is_ignored(entry, is_folder, rules):
                continue
            if not is_folder:
                yield entry
            elif not os.path.exists(entry / "pyvenv.cfg") and not RunFolder(entry).is_run():
                queue.append((entry, rules))


def pack(
    workdir: Path,
    archive: BinaryIO,
    limit: int = SHIPPING_LIMIT,
    secrets: Secrets | None = None,
    is_wanted: Callable[[Path], bool] = lambda path: True,
) -> None:
    """`secrets` are masked in YAML files, since the spec usually lies in the workdir."""
    try:
        _pack(workdir, filter(is_wanted, walk(workdir)), archive, limit, secrets)
    except OSError as error:
        remedy = "Mend that file or list it in .launchignore." if error.filename else "Free some disk space."
        raise InputError(f"cannot pack the workdir: {error}. {remedy}") from None


def pack_to_share(spec: JobSpec, archive: BinaryIO, limit: int = SHIPPING_LIMIT) -> list[Path]:
    """For a store: without the spec's secrets, and without the private files, which it returns."""
    private, is_private = [], private_files(spec)

    def is_shared(path: Path) -> bool:
        if is_kept_out := is_private(path):
            private.append(path.relative_to(spec.workdir))
        return not is_kept_out

    pack(Path(spec.workdir), archive, limit, Secrets.of(spec) if secrets_of(spec) else None, is_shared)
    return private


def private_files(spec: JobSpec) -> Callable[[Path], bool]:
    """Tells a file such as .env, and a configuration with one of the secrets, which a mask would spoil."""
    secrets = Secrets.of(spec) if secrets_of(spec) else None

    def is_private(path: Path) -> bool:
        if secrets and path.suffix in _YAML and path.is_file() and not path.is_symlink():
            text = os.fsdecode(path.read_bytes())
            return not _IS_A_SPEC.search(text) and secrets.hide_in_yaml(text) != text
        return bool(_PRIVATE_FILE.fullmatch(path.name))

    return is_private


def private_variables(workdir: Path) -> dict[str, str]:
    """The secrets of the private files at the workdir's top, which a script may load and print."""
    found: dict[str, str] = {}
    for path in (path for path in workdir.glob("*env*") if _PRIVATE_FILE.fullmatch(path.name)):
        with contextlib.suppress(InputError):
            found.update(secret_names.in_script(read_text(path, 1 << 20)) if path.is_file() else ())
    return found


def _pack(
    workdir: Path, paths: Iterable[Path], archive: BinaryIO, limit: int, secrets: Secrets | None
) -> None:
    sizes = {path: path.lstat().st_size for path in paths if path.is_symlink() or path.is_file()}
    if (total := sum(sizes.values())) > limit:
        by_top: Counter[str] = Counter()
        for path, size in sizes.items():
            by_top[path.relative_to(workdir).parts[0]] += size
        largest = ", ".join(f"{name} ({_mib(size)})" for name, size in by_top.most_common(5))
        raise InputError(
            f"the workdir {workdir} holds {_mib(total)}, and at most {_mib(limit)} are shipped to other "
            f"nodes. The largest parts: {largest}. List them in .gitignore or .launchignore, and keep data "
            "on the nodes."
        )
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in sizes:
            member = tar.gettarinfo(path, str(path.relative_to(workdir)))
            if member.issym():
                target = Path(os.path.abspath(path.parent / member.linkname))
                is_shipped = target.is_relative_to(workdir)
                member.linkname = os.path.relpath(target, path.parent) if is_shipped else str(target)
            if secrets and member.isreg() and path.suffix in _YAML:
                data = os.fsencode(secrets.hide_in_yaml(os.fsdecode(path.read_bytes())))
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
                continue
            with open(path, "rb") if member.isreg() else contextlib.nullcontext() as content:
                tar.addfile(member, content)
    archive.flush()


def unpack(archive: Path, folder: Path) -> None:
    """An archive from a run folder, which anybody may have made. The folder appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}-{os.getpid()}")
    try:
        files.unpack(archive, draft)
        draft.rename(folder)
    except LaunchError as error:
        raise LaunchError(f"{error}. Remove it, and name the code with --set workdir=FOLDER.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def code_of(spec: JobSpec, known: Iterable[str] = ()) -> dict[str, str]:
    """Hashes by file name, to notice a change. `known` files count even if new data has crowded them out."""
    if spec.recipe in catalog.RECIPES:
        return {"ranklaunch's recipes": ranklaunch.__version__}
    workdir, hashes = Path(spec.workdir), {}
    for path in sorted(
        {*islice(walk(workdir), _FILES_SEARCHED_FOR_CODE), *(workdir / inside(n) for n in known)}
    ):
        if path.suffix in files.CODE_SUFFIXES and path.is_file():
            with contextlib.suppress(OSError):
                hashes[str(path.relative_to(workdir))] = files.describe(path, "")["sha256"]
    return hashes


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """New files alone are no change: jobs write such files themselves."""
    changed = sorted(name for name in {*before, *now} if before.get(name) != now.get(name))
    return changed if any(name in before for name in changed) else []


def _rules(folder: Path) -> Rules:
    rules = []
    for name in _IGNORE_FILES:
        with contextlib.suppress(OSError, ValueError):
            lines = (folder / name).read_text("utf-8-sig", errors="replace").splitlines()
            rules.append((folder, GitIgnoreSpec.from_lines(lines)))
    return rules


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(f"{path.relative_to(base)}{'/' if is_folder else ''}").include
        if verdict is not None:
            return verdict
    return False


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
