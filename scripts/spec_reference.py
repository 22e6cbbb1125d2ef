"""Rewrites the table of fields in docs/spec.md from the model."""

import json
import re
from pathlib import Path

from pydantic.fields import FieldInfo

from ranklaunch.spec.model import JobSpec, fields_of, section_of
from ranklaunch.spec.values import SECONDS_IN

PAGE = Path(__file__).parent.parent / "docs" / "spec.md"
_TABLE = re.compile(r"^\| Field \| Default \| Meaning \|\n(\|.*\n)*", re.M)


def current_page() -> str:
    rows = ["| Field | Default | Meaning |", "|---|---|---|"]
    fields = list(fields_of(JobSpec))
    sections = {path[0] for path, field in fields if section_of(field)}
    for path, field in sorted(fields, key=lambda entry: entry[0][0] in sections):
        name = f"`{'.'.join(path)}`"
        cells = [f"**{name}**", ""] if section_of(field) else [name, _default(field)]
        rows.append(f"| {' | '.join(cells)} | {field.description} |".replace("|  |", "| |"))
    page, count = _TABLE.subn(lambda _: "\n".join(rows) + "\n", PAGE.read_text("utf-8"))
    assert count == 1, f"{PAGE} must have one table of fields"
    return page


def _default(field: FieldInfo) -> str:
    value = field.default
    if isinstance(field.json_schema_extra, dict):
        return str(field.json_schema_extra["defaultText"])
    if field.is_required():
        return "required"
    if isinstance(value, float):  # only durations have such a default
        unit = next(unit for unit in "hms" if value % SECONDS_IN[unit] == 0 or unit == "s")
        return f"`{value / SECONDS_IN[unit]:g}{unit}`"
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
