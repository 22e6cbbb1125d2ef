"""The spec's JSON Schema, for editors. It describes the YAML as they read it, not the checked values."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from ranklaunch.spec.model import JobSpec
from ranklaunch_worker.recipes import catalog
from ranklaunch_worker.train.options import rule_of

_SCALARS = ["string", "number", "boolean"]  # `name: 2024` is text to us, but a number to an editor


class _AsTyped(GenerateJsonSchema):
    schema_dialect = "http://json-schema.org/draft-07/schema#"  # the newest that all YAML editors read

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": _SCALARS}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """An empty field has its default."""
        inner = self.generate_inner(schema["schema"])
        either = self.get_union_of_schemas([inner, {"type": "null"}])
        is_plain = isinstance(schema["default"], str | int | float)
        return either | ({"default": schema["default"]} if is_plain else {})

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def spec_schema() -> dict[str, Any]:
    schema = JobSpec.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_AsTyped)
    fields = schema["properties"]
    fields["recipe"]["examples"] = list(catalog.RECIPES)
    fields["env"]["anyOf"][0]["additionalProperties"] = {"type": [*_SCALARS, "null"]}
    del fields["name"]["default"]  # it is the file's stem
    definitions = schema.pop("$defs")
    return {
        "$schema": _AsTyped.schema_dialect,
        **schema,
        "title": "A ranklaunch job",
        "allOf": [_params_of(recipe) for recipe in catalog.RECIPES],
        "definitions": definitions,
    }


def schema_text() -> str:
    return json.dumps(spec_schema(), indent=2) + "\n"


def _params_of(recipe: str) -> dict[str, Any]:
    """Names and hints only: the values are for `launch` to judge."""
    params: dict[str, Any] = {}
    for field in dataclasses.fields(catalog.params_class(recipe)):
        rule = rule_of(field)
        params[field.name] = {"description": rule.expected}
        if isinstance(field.default, str | int | float):
            params[field.name]["default"] = field.default
        if rule.choices:
            params[field.name]["examples"] = list(rule.choices)
    return {
        "if": {"properties": {"recipe": {"const": recipe}}, "required": ["recipe"]},
        "then": {"properties": {"params": {"properties": params, "additionalProperties": False}}},
    }
