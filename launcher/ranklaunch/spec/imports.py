"""Which frameworks a script imports, found by reading it: importing one takes seconds."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

_PACKAGES = {
    "mindspore": "mindspore mindformers mindcv mindnlp mindocr mindyolo mindone ranklaunch_worker.train",
    "torch": "torch torch_npu torchvision torchaudio transformers accelerate deepspeed lightning "
    "pytorch_lightning megatron mindspeed diffusers timm trl peft mmengine",
    "paddle": "paddle paddlenlp",
}
_FRAMEWORK_OF = {name: framework for framework, names in _PACKAGES.items() for name in names.split()}
_LEVELS, _MOST_FILES, _MOST_BYTES = 3, 200, 1 << 20
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*")


def frameworks_of(script: Path, folders: Sequence[Path]) -> dict[str, str]:
    """Each with its first evidence, as in "train.py imports torch". `folders` hold the user's modules."""
    found: dict[str, str] = {}
    queue, seen = [(script, 0, tuple(folders))], {script}
    for file, level, roots in queue:
        if file.suffix == ".sh":
            text = shell_text(file)
            modules = re.findall(r"\s-m\s+([\w.]+)", text)
            # Each is a program of its own, whose folder is on its path.
            further = [(path, (path.parent, *roots)) for path in _named_files(text, (file.parent, *roots))]
        else:
            modules, further = list(_imports(file)), []
        for module in modules:
            if package := _known_package(module):
                verb = "runs" if file.suffix == ".sh" else "imports"
                found.setdefault(_FRAMEWORK_OF[package], f"{os.path.relpath(file)} {verb} {package}")
            elif dots := len(module) - len(module.lstrip(".")):
                further += [
                    (path, roots) for path in _module_files(module[dots:], file.parents[dots - 1 :][:1])
                ]
            else:
                further += [(path, roots) for path in _module_files(module, roots)]
        for path, its_roots in further if level < _LEVELS else ():
            if path not in seen and len(seen) < _MOST_FILES:
                seen.add(path)
                queue.append((path, level + 1, its_roots))
    return found


def frameworks_of_module(module: str, folder: Path) -> dict[str, str]:
    """For `python -m`."""
    if package := _known_package(module):
        return {_FRAMEWORK_OF[package]: f"{module} is part of {package}"}
    found: dict[str, str] = {}
    for file in _module_files(f"{module}.__main__", [folder]):
        found |= frameworks_of(file, [folder])
    return found


def _known_package(module: str) -> str | None:
    return next((name for name in _FRAMEWORK_OF if f"{module}.".startswith(f"{name}.")), None)


def _module_files(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Those that importing it runs: its packages' too."""
    for place in roots:
        for name in module.split("."):
            place /= name
            yield from filter(os.path.isfile, (place / "__init__.py", Path(f"{place}.py")))


def shell_text(file: Path) -> str:
    """Without comments, and with its lines where they were."""
    return _COMMENT.sub("", _start_of(file).decode(errors="replace"))


def _named_files(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    for name in re.findall(r"(?<![\w./-])[\w./-]+\.(?:py|sh)\b", text):
        # A variable often stands for the path's start, as in $HERE/train.py.
        tails = (name, name.partition("/")[2], os.path.basename(name))
        places = (Path(os.path.abspath(folder / tail)) for tail in tails for folder in folders)
        if path := next(filter(os.path.isfile, places), None):
            yield path


def _imports(file: Path) -> Iterator[str]:
    source = _start_of(file)
    if not (nodes := _nodes(source)):  # the ranks' Python may know syntax that ours does not
        yield from map(bytes.decode, re.findall(rb"(?m)^[ \t]*(?:import|from) +([\w.]+)", source))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (start + alias.name for alias in node.names)


def _nodes(source: bytes) -> list[ast.AST]:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")  # the ranks will show them
        return list(ast.walk(ast.parse(source)))
    return []


def _start_of(file: Path) -> bytes:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read(_MOST_BYTES)
    return b""
