"""The spec of a job that a command line describes: a script and its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

from ranklaunch.errors import InputError
from ranklaunch.spec import imports, rules
from ranklaunch.spec.loading import load_built, spec_as_yaml
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import workdir

_LAUNCHER_MODULE = r"torch\.distributed\.(?:run|launch)|paddle\.distributed\.launch"
# Only where a command begins, or a variable that holds one: not in `pkill msrun` or `--mode torchrun`.
_CALLS_A_LAUNCHER = re.compile(
    r"""(?:^|[;&|(`{]|\w=["'])[ \t]*"""
    r"(?:(?:\w+=\S*|if|then|else|do|!|(?:exec|eval|env|nohup|time|timeout|srun|taskset|numactl)"
    r"(?:[ \t]+[-\d]\S*)*)[ \t]+)*"
    r"(?:[\w.${}/-]*/)?(?:(msrun|torchrun|mpirun|deepspeed|accelerate launch)[ \t]"
    rf"|(?!echo )\S+[ \t]+(?:-u[ \t]+)?-m[ \t]+({_LAUNCHER_MODULE})\b)",
    re.M,
)


def spec_of_script(
    script: str,
    arguments: Sequence[str],
    is_module: bool,
    overrides: Sequence[str],
    tell: Callable[[str], None],
) -> JobSpec:
    if any(override.partition("=")[0] in ("run", "recipe") for override in overrides):
        raise InputError(f"{script} is what this job runs. Leave out --set run and --set recipe.")
    name = script.removesuffix(".__main__").rpartition(".")[2] if is_module else Path(script).stem

    def load(run: list[str], more: Sequence[str] = ()) -> JobSpec:
        text = spec_as_yaml({"name": name, "run": run})
        return load_built(Path("job").absolute(), [*overrides, *more], text)

    if is_module:
        _check_module(script)
    else:
        _check_file(script)
    settings = load(["python"])  # what the overrides say
    folder, file, more = Path(settings.workdir), Path(os.path.realpath(script)), []
    if "framework" not in settings.model_fields_set:
        found = (
            imports.frameworks_of_module(script, folder)
            if is_module
            else imports.frameworks_of(file, [file.parent, folder])
        )
        more.append(f"framework={_chosen(found, script, tell)}")
    if is_module:
        start = ["python", "-m", script]
    else:
        start = ["bash" if script.endswith(".sh") else "python", _as_ranks_name_it(script, folder, tell)]
    run, dollar = _with_unknown_placeholders_as_text([*start, *arguments], settings, tell)
    return load(run, [*more, *dollar])


def _check_module(module: str) -> None:
    if module.endswith(".py") or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module):
        raise InputError(f"-m takes a module such as package.train, not {module}. For a file, leave out -m.")
    if re.fullmatch(_LAUNCHER_MODULE, module):
        raise InputError(f"every rank would start a job of its own with {module}. Name the script itself.")


def _check_file(script: str) -> None:
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        problem = "is not a file that you may read" if os.path.exists(script) else "does not exist"
        raise InputError(
            f"the script {script} {problem}. Check the path, which begins in the current folder."
        )
    text = imports.shell_text(Path(script)) if script.endswith(".sh") else ""
    if call := _CALLS_A_LAUNCHER.search(text.replace("\\\n", "  ")):  # a continued line is one command
        line, launcher = text.count("\n", 0, call.start(call.lastindex or 0)) + 1, call[1] or call[2]
        raise InputError(
            f"{script}:{line} calls {launcher}, so every rank would start a job of its own. "
            f"Put plain `python` in place of {launcher} and its options, and give the ranks with -n."
        )


def _chosen(found: dict[str, str], script: str, tell: Callable[[str], None]) -> str:
    if len(found) > 1:
        choices = " or ".join(f"--set framework={name}" for name in found)
        raise InputError(
            f"cannot tell the framework: {', and '.join(found.values())}. Put {choices} before the script."
        )
    if not found:
        tell(f"framework none: found no import of one in {script}; if it uses one, add --set framework=NAME")
        return "none"
    [(framework, evidence)] = found.items()
    tell(f"framework {framework}: {evidence}")
    return framework


def _as_ranks_name_it(script: str, folder: Path, tell: Callable[[str], None]) -> str:
    """From the workdir, if it lies within: on other nodes that is a copy at another path."""
    typed = Path(script).absolute()
    if ".." in typed.parts or not typed.is_relative_to(folder):
        typed, folder = typed.parent.resolve() / typed.name, folder.resolve()
    if not typed.is_relative_to(folder):
        tell(f"{typed} is outside the workdir, so it is not shipped: other nodes need it at that path")
        return str(typed)
    near_the_top = takewhile(lambda path: len(path.parts) <= len(typed.parts), workdir.walk(folder))
    if not any(map(typed.is_relative_to, near_the_top)):
        tell(f"{script} is among the workdir's ignored files, so other nodes do not get it")
    relative = str(typed.relative_to(folder))
    return f"./{relative}" if relative.startswith("-") else relative


def _with_unknown_placeholders_as_text(
    words: list[str], settings: JobSpec, tell: Callable[[str], None]
) -> tuple[list[str], list[str]]:
    """A `run` list has no escape, so a parameter supplies their `$`. Returns its override too."""
    name = "dollar"
    while name in settings.params:
        name += "_"
    braced = re.compile(r"\$\{[^}]*\}")
    unknown = [
        text
        for text in dict.fromkeys(text for word in words for text in braced.findall(word))
        if any(rules.problems(settings.model_copy(update={"run": [text]})))
    ]
    if not unknown:
        return words, []
    tell(f"not defined, so the script gets it as text: {', '.join(unknown)}")
    escaped = {text: text.replace("$", f"${{params.{name}}}") for text in unknown}
    run = [braced.sub(lambda match: escaped.get(match[0], match[0]), word) for word in words]
    return run, [f"params.{name}=$"]
