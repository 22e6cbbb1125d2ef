"""What sets several runs apart."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence

import yaml

from ranklaunch.errors import LaunchError
from ranklaunch.store.run import RunFolder


def settings_of(spec_text: str, versions: Mapping[str, str]) -> dict[str, str]:
    """By the dotted names that `--set` takes."""
    try:
        spec = yaml.safe_load(spec_text)
    except yaml.YAMLError:
        spec = None  # the page still shows its text
    fields = _flattened(spec, "") if isinstance(spec, dict) else {}
    return fields | {f"{name} version": version for name, version in versions.items()}


def origins_of(run: RunFolder) -> dict[str, str]:
    facts = run.provenance_facts()
    found = {f"package {name}": str(version) for name, version in (facts["packages"] or {}).items()}
    if commit := facts["git_commit"]:
        found["git commit"] = str(commit)[:12] + ", with changes" * bool(facts["git_dirty"])
    with contextlib.suppress(LaunchError):
        found |= {f"file {name}": str(digest)[:8] for name, digest in run.last_start()["code"].items()}
    return found


def differing(runs: Sequence[Mapping[str, str]]) -> dict[str, list[str | None]]:
    names = dict.fromkeys(name for settings in runs for name in settings)
    rows = {name: [settings.get(name) for settings in runs] for name in names}
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def _flattened(data: Mapping[object, object], prefix: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            fields |= _flattened(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            fields[f"{prefix}{key}"] = text
    return fields
