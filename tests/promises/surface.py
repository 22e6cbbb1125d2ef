"""What users rely on, as lines of text. A line that was once promised must always be among them."""

import dataclasses
import importlib
import inspect
import os
from pathlib import Path

import click

from ranklaunch.cli.main import launch
from ranklaunch.node.cards.card import bare_card
from ranklaunch.plan import binding, environment
from ranklaunch.spec.model import JobSpec
from ranklaunch_worker import protocol
from ranklaunch_worker.recipes import catalog

PROMISED = Path(__file__).parent / "promised"
OUR_OWN_VARIABLES = {value for name, value in vars(protocol).items() if name.endswith("_VARIABLE")}


def broken(topic, lines):
    """The promises of `promised/TOPIC.txt` that are not among the lines."""
    file, lines = PROMISED / f"{topic}.txt", set(lines)
    promised = set(file.read_text().splitlines())
    if os.environ.get("ADD_PROMISES"):
        file.write_text("".join(f"{line}\n" for line in sorted(promised | lines)))
    return missing(promised, lines)


def missing(promised, lines):
    """To need fewer of something breaks nothing."""

    def is_kept(line):
        start, needs, count = line.rpartition(" at most ")
        return any(f"{start}{needs}{n}" in lines for n in range(int(count) + 1)) if needs else line in lines

    return sorted(line for line in promised if not is_kept(line))


def python_names():
    for module_name, unlisted in (
        ("ranklaunch.api", []),
        ("ranklaunch_worker", ["Callback"]),  # `import *` must not need MindSpore
        ("ranklaunch_worker.train", []),
    ):
        module = importlib.import_module(module_name)
        for name in (*module.__all__, *unlisted):
            yield from described(f"{module_name}.{name}", getattr(module, name))


def described(name, thing):
    yield name
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from arguments(name, thing)
    elif inspect.ismodule(thing):
        for member, function in inspect.getmembers(thing, inspect.isfunction):
            if function.__module__ == thing.__name__ and not member.startswith("_"):
                yield from described(f"{name}.{member}", function)
    elif inspect.isclass(thing):
        yield from class_members(name, thing)


def class_members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ranklaunch")]
    inherited = {member for base in kind.__mro__ if base not in ours for member in vars(base)}
    yield from (f"{name} is a {base.__name__}" for base in ours[1:])
    if "__init__" in vars(kind) and not inspect.isabstract(kind) and not getattr(kind, "_is_protocol", False):
        is_by_keyword = kind.__name__ == "TrainParams"  # its fields may change their order
        yield from () if is_by_keyword else arguments(name, kind)
    for base in ours:
        yield from (f"{name}.{field}" for field in inspect.get_annotations(base) if field[0] != "_")
        for member in vars(base).keys() - inherited:
            if member[0] != "_" and not inspect.isclass(value := getattr(kind, member)):
                yield from described(f"{name}.{member}", value)
    if inspect.isabstract(kind):  # a new abstract method would break every subclass
        yield f"{name} needs methods: at most {len(kind.__abstractmethods__)}"


def arguments(name, function):
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(found, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}() takes any {'keywords' if each.kind == each.VAR_KEYWORD else 'arguments'}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}() takes {each.name} in place {place}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{name}() takes {each.name} by name"
    named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = sum(each.default is each.empty for each in named)
    yield f"{name}() needs arguments: at most {needed}"


def commands(name="launch", command=launch):
    yield name
    context = click.Context(command)
    positional = [each for each in command.params if isinstance(each, click.Argument)]
    for place, each in enumerate(positional, 1):
        yield f"{name} takes argument {place}"
        yield from [f"{name} takes any number of arguments"] * (each.nargs == -1)
    yield f"{name} needs arguments: at most {sum(each.required for each in command.params)}"
    for each in command.params:
        for flag in (*each.opts, *each.secondary_opts) if each not in positional else ():
            yield f"{name} {flag}{'' if each.is_flag else ' VALUE'}"
            yield from (f"{name} {flag} {choice}" for choice in getattr(each.type, "choices", ()))
            yield from [f"{name} {flag} may be repeated"] * each.multiple
    for inner in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(f"{name} {inner}", command.get_command(context, inner))


def spec_fields():
    schema = JobSpec.model_json_schema()

    def below(name, node):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for word in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{name}: {word}"
        for other in node.get("anyOf", []):
            yield from below(name, other)
        for field, inner in node.get("properties", {}).items():
            path = f"{name}.{field}".lstrip(".")
            yield path
            yield from [f"{path} is optional"] * (field not in node.get("required", []))
            yield from below(path, inner)

    return below("", schema)


def recipe_params():
    for recipe in catalog.RECIPES:
        yield from (f"{recipe}: {field.name}" for field in dataclasses.fields(catalog.params_class(recipe)))


def rank_variables():
    attempt = environment.Attempt(2, [20000, 20001, 20002], 61000, {0: "/checkpoint"})
    for framework in ("mindspore", "paddle", "none"):
        for device in ("cpu", "gpu", "ascend"):
            cards = {str(number): bare_card(number, number) for number in (0, 1) if device != "cpu"}
            addresses = {int(number): f"192.0.2.1{number}" for number in cards}
            node = binding.Node(
                "a", "192.0.2.1", 2, range(8), {}, "/v/python", "/v", "/w", "/s", cards, addresses
            )
            spec = JobSpec.model_validate({"run": "x", "framework": framework})
            plan = binding.bind(spec, device, [node], None)
            for name in environment.rank_launch(spec, plan, plan.ranks[0], attempt).env:
                if name not in OUR_OWN_VARIABLES:
                    yield f"{framework} on {device}: {name}"


def keys(name, data, opaque=()):
    """Dotted paths. The keys below an `opaque` one are the job's own."""
    if isinstance(data, list):
        for item in data:
            yield from keys(f"{name}[]", item, opaque)
    elif isinstance(data, dict):
        for key, value in data.items():
            yield f"{name}.{key}"
            yield from () if key in opaque else keys(f"{name}.{key}", value, opaque)
