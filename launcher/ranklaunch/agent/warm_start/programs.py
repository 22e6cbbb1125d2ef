"""Whether a rank's program could tell that the framework was imported before it began.

It cannot if it does nothing else first. One that sets OMP_NUM_THREADS and then imports could, so
whatever is not plainly harmless is started plainly.
"""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ranklaunch.wire.orders import StandbyOrder
from ranklaunch_worker.protocol import TRAINER

# The frameworks import these themselves. With any other, such as cv2, the order may matter.
_HARMLESS = sys.stdlib_module_names | {"numpy", "scipy", "PIL", "ranklaunch_worker"}


class Unfit(Exception):
    """Says why, or nothing if there would be nothing to gain."""


@dataclass(frozen=True)
class Program:
    entry: str  # as sys.argv[0] will be
    search_first: str  # as sys.path[0] will be
    modules: tuple[str, ...]  # to import ahead


def examine(order: StandbyOrder, lib: Path) -> Program:
    arguments, cwd, env = order["arguments"], order["cwd"], order["env"]  # `SCRIPT ...` or `-m MODULE ...`
    is_module = arguments[0] == "-m"
    first = os.path.realpath(cwd) if is_module else str(Path(cwd, arguments[0]).resolve().parent)
    search_path = first, *env.get("PYTHONPATH", "").split(":")
    reader = _Reader(
        [Path(cwd, folder) for folder in search_path if folder], [order["modules"][0], *order["importers"]]
    )
    if not is_module:
        files, entry = [Path(cwd, arguments[0])], arguments[0]
    elif arguments[1] == TRAINER:
        own_module, is_own, _ = arguments[2].partition(":")  # is imported before the trainer
        if is_own:
            reader.reaches_framework(reader.files_of(own_module))
        entry = str(lib.joinpath(*TRAINER.split("."), "__main__.py"))
        return Program(entry, first, ("mindspore", f"{TRAINER}.loop"))
    else:
        files = reader.files_of(f"{arguments[1]}.__main__")
        entry = str(files[-1]) if files else ""
    if not reader.reaches_framework(files):
        raise Unfit
    return Program(entry, first, tuple(order["modules"]))


class _Reader:
    def __init__(self, folders: list[Path], packages: Sequence[str]) -> None:
        """`packages` are the framework, and those that import it."""
        self._folders, self._packages = folders, packages
        self._seen: set[Path] = set()

    def files_of(self, module: str, folders: Sequence[Path] | None = None) -> list[Path]:
        """The user's files that importing the module runs, in order."""
        files: list[Path] = []
        folders = folders or self._folders
        for part in module.split("."):
            candidates = (f / name for f in folders for name in (f"{part}/__init__.py", f"{part}.py"))
            if file := next(filter(os.path.isfile, candidates), None):
                files.append(file)
                folders = [file.parent] if file.name == "__init__.py" else []
            else:
                folders = [folder / part for folder in folders]
        return files

    def reaches_framework(self, files: Sequence[Path]) -> bool:
        return any(self._reaches_in(file) for file in files)

    def _reaches_in(self, file: Path) -> bool:
        if file in self._seen:
            return False
        is_entry = not self._seen
        self._seen.add(file)
        try:
            source = file.read_bytes()
            statements = ast.parse(source).body
        except (OSError, SyntaxError, ValueError, RecursionError):
            raise Unfit from None
        is_told = not is_entry or self._packages[0].encode() in source
        return any(self._is_reached_by(statement, file, is_told) for statement in statements)

    def _is_reached_by(self, statement: ast.stmt, file: Path, is_told: bool) -> bool:
        def unfit(what: str) -> Unfit:
            reason = f"{file.name}:{statement.lineno} {what} before importing {self._packages[0]}"
            return Unfit(reason if is_told else "")

        if not isinstance(statement, ast.Import | ast.ImportFrom):
            if not _only_defines(statement):
                raise unfit("runs code")
            return False
        level = getattr(statement, "level", 0)
        for module in _imported(statement):
            package = module.partition(".")[0]
            if package in self._packages and not level:
                return True
            files = self.files_of(module, file.parents[level - 1 :][:1] if level else None)
            if self.reaches_framework(files):
                return True
            if not files and not level and package not in _HARMLESS:
                raise unfit(f"imports {package}")
        return False


def _imported(statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    package = getattr(statement, "module", None)
    for alias in statement.names:
        yield f"{package}.{alias.name}" if package else alias.name


def _only_defines(statement: ast.stmt) -> bool:
    """A docstring, a plain function, or a name for a value that takes no call to compute."""
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list and not _calls(statement.args)
    if isinstance(statement, ast.Assign):
        return all(isinstance(target, ast.Name) for target in statement.targets) and not _calls(statement)
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _calls(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(tree))
