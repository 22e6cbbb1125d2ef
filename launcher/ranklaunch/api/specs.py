"""A checked job spec, from a file or from Python's own values."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError
from ranklaunch.spec.limits import MAX_SPEC_BYTES
from ranklaunch.text import read_text


class Spec:
    """A job, with the fields of a spec file. Relative paths begin in the current folder."""

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        from ranklaunch.spec.loading import spec_as_yaml  # late, like all that needs pydantic

        if fields is not None and not isinstance(fields, Mapping):
            raise InputError("Spec takes a dict or keywords. For a file, use Spec.load(path).")
        self._is_built = True
        self._check(Path("job").absolute(), spec_as_yaml(_plain({**(fields or {}), **more}, "")), [])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Spec:
        """From a YAML file. Relative paths begin in its folder."""
        spec, file = cls.__new__(cls), Path(path_text(path)).absolute()
        spec._is_built = False
        spec._check(file, read_text(file, MAX_SPEC_BYTES), [])
        return spec

    def override(self, changes: Mapping[str, Any]) -> Spec:
        """A new spec with changes such as `{"params.lr": 0.01}`, which its runs list as their overrides."""
        spec = copy.copy(self)
        spec._check(self._path, self._text, self._overrides + as_overrides(changes))
        return spec

    def to_dict(self) -> dict[str, Any]:
        """Every field, with the defaults filled in and the paths absolute."""
        return self._job.model_dump(exclude_none=True)

    def __repr__(self) -> str:
        return f"<Spec {self._job.name}>"  # no values: they may be secrets

    def _check(self, path: Path, text: str, overrides: list[str]) -> None:
        from ranklaunch.spec.loading import load_built, load_spec

        self._path, self._text, self._overrides = path, text, overrides
        self._job = (load_built if self._is_built else load_spec)(path, overrides, text)


def path_text(path: object) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"expected text or a path, not {path!r}.")
    return str(os.fspath(path))


def as_overrides(changes: Mapping[str, Any]) -> list[str]:
    """As they would follow `--set`."""
    if not isinstance(changes, Mapping):
        raise InputError('expected the changes as a dict, as in {"params.lr": 0.01}.')
    return [
        f"{name}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in _plain(changes, "").items()
    ]


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, as a sweep makes them
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_plain(item, name) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise InputError(
        f"{name}: a spec cannot hold a {type(value).__name__}. Use text, numbers, lists or dicts."
    )
