"""The parameters that every recipe takes. A recipe's own class adds fields and may change defaults."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, TypeVar

from ranklaunch_worker.train import options, schedules
from ranklaunch_worker.train.options import Span

Problem = tuple[str, str]  # the parameter's name, and what is wrong with it
P = TypeVar("P", bound="TrainParams")

_OF_A_GROUP = ("lr", "schedule", "weight_decay", *schedules.SETTINGS)


@dataclass(frozen=True)
class TrainParams:
    default_epochs: ClassVar[float] = 1

    steps: int | None = options.integer(None, least=1)
    epochs: float | None = options.positive(None)
    seed: int = options.integer(0, least=0)
    batch_size: int = options.integer(32, least=1)
    accumulate: int = options.integer(1, least=1)
    reader_threads: int = options.integer(0, least=0)

    optimizer: str = options.choice("momentum", ("momentum", "sgd", "adam", "lars"))
    momentum: float = options.fraction(0.9)
    beta2: float | None = options.fraction(None)
    lars_coefficient: float | None = options.positive(None)
    weight_decay: float = options.non_negative(1e-4)
    groups: tuple[Mapping[str, Any], ...] = options.listed(
        (), "a list such as [{match: backbone, lr: 1e-5}]", lambda group: isinstance(group, dict)
    )

    lr: float = options.positive(0.01)
    schedule: str = options.choice("linear", schedules.SCHEDULES)
    warmup: Span | None = options.span(None)
    lr_init: float | None = options.non_negative(None)
    lr_end: float | None = options.non_negative(None)
    power: float | None = options.positive(None)
    milestones: tuple[int, ...] | None = options.rising_integers(None)
    gamma: float | None = options.positive(None)
    hold_epochs: int | None = options.integer(None, least=0)
    decay_epochs: float | None = options.positive(None)

    mode: str = options.choice("graph", ("graph", "pynative"))
    amp: str = options.choice("O0", ("O0", "O2", "O3"))
    loss_scale: float = options.positive(1.0)
    loss_scale_window: int = options.integer(0, least=0)
    fusion: tuple[int, ...] | None = options.rising_integers(None)
    data_sink: bool = options.flag(False)
    graph_kernel: bool = options.flag(False)

    pretrained: str | None = options.path()
    pretrained_only: tuple[str, ...] = options.texts()
    pretrained_skip: tuple[str, ...] = options.texts()

    evaluate: bool = options.flag(False)
    validate_every: Span = options.span(0)
    validation_batch_size: int | None = options.integer(None, least=1)
    validation_samples: int | None = options.integer(None, least=1)
    sample_images: int = options.integer(0, least=0)
    images_every: Span = options.span(0)

    checkpoint_every: Span = options.span(500)
    log_every: Span = options.span(100)
    profile: tuple[int, ...] | None = options.rising_integers(None, length=2)
    save_graphs: bool = options.flag(False)

    def total_steps(self, steps_per_epoch: int) -> int:
        """`steps` wins over `epochs`, so that it can shorten any job from the command line."""
        if self.steps is not None:
            return self.steps
        return max(1, round((self.epochs or self.default_epochs) * steps_per_epoch))

    def of_group(self: P, group: Mapping[str, Any]) -> P:
        """With the group's own values. A schedule of its own inherits only the settings that it uses."""
        own = self._converted({name: value for name, value in group.items() if name != "match"})
        uses = schedules.SCHEDULES[own.get("schedule", self.schedule)].uses
        unused: dict[str, Any] = {name: None for name in schedules.SETTINGS if name not in uses}
        return replace(self, **{"groups": (), **unused, **own})

    def conflicts(self) -> Iterator[Problem]:
        """Values that are fine one by one but not together."""
        yield from self._schedule_conflicts()
        if self.optimizer == "adam":
            yield from (
                (name, "must be above 0 with adam")
                for name in ("momentum", "beta2")
                if getattr(self, name) == 0
            )
        if self.evaluate and not self.pretrained:
            yield "evaluate", "needs weights to score: set pretrained to a file, or to a checkpoint's folder"
        needs = (
            ("beta2", self.optimizer == "adam", "optimizer: adam"),
            ("lars_coefficient", self.optimizer == "lars", "optimizer: lars"),
            ("pretrained_only", self.pretrained, "pretrained"),
            ("pretrained_skip", self.pretrained, "pretrained"),
            ("images_every", self.sample_images, "sample_images"),
            ("graph_kernel", self.mode == "graph", "mode: graph"),
            ("save_graphs", self.mode == "graph", "mode: graph"),
        )
        for name, is_met, other in needs:
            if getattr(self, name) and not is_met:
                yield name, f"has no effect without {other}; set that too, or remove this"
        for number, group in enumerate(self.groups, 1):
            yield from (("groups", f"group {number}: {text}") for text in self._group_problems(group))

    @classmethod
    def check(cls, values: Mapping[str, object]) -> list[Problem]:
        return cls._wrong_values(values) or list(cls.parse(values).conflicts())

    @classmethod
    def parse(cls: type[P], values: Mapping[str, object]) -> P:
        """Build from values that `check` has passed. None stands for the default."""
        return cls(**cls._converted(values))

    @classmethod
    def path_names(cls) -> list[str]:
        return [name for name, rule in cls._rules().items() if rule.is_path]

    @classmethod
    def _rules(cls) -> dict[str, options.Rule]:
        """A field that only changes an inherited default keeps the inherited rule."""
        rules: dict[str, options.Rule] = {}
        for kind in filter(is_dataclass, reversed(cls.__mro__)):
            for field in fields(kind):
                if "rule" in field.metadata or field.name not in rules:
                    rules[field.name] = options.rule_of(field)
        return rules

    @classmethod
    def _converted(cls, values: Mapping[str, object]) -> dict[str, Any]:
        rules = cls._rules()
        return {name: rules[name].convert(value) for name, value in values.items() if value is not None}

    @classmethod
    def _wrong_values(cls, values: Mapping[str, object]) -> list[Problem]:
        known = cls._rules()
        problems = []
        for name, value in values.items():
            if name not in known:
                hint = (
                    options.suggestion(str(name), known) or f"; the recipe takes {', '.join(sorted(known))}"
                )
                problems.append((str(name), f"unknown parameter{hint}"))
            elif message := options.complaint(known[name], value):
                problems.append((name, message))
        return problems

    def _schedule_conflicts(self) -> Iterator[Problem]:
        schedule = schedules.SCHEDULES[self.schedule]
        for name in schedules.SETTINGS:
            if getattr(self, name) is not None and name not in schedule.uses:
                yield name, f"has no effect with the {self.schedule} schedule; remove it or set it to null"
        for name in schedule.needs:
            if getattr(self, name) is None:
                yield name, f"is missing, and the {self.schedule} schedule needs it"
        for name in ("lr_init", "lr_end"):
            if (getattr(self, name) or 0) > self.lr:
                yield name, f"must not be above lr ({self.lr:g})"
        if self.lr_init and not self.warmup and "warmup" in schedule.uses:
            yield "lr_init", "has no effect without warmup; set that too, or remove this"

    def _group_problems(self, group: Mapping[str, Any]) -> list[str]:
        own = {name: value for name, value in group.items() if name != "match"}
        if not isinstance(group.get("match"), str) or not group["match"]:
            return ["needs match, a part of the names of its weights, as in {match: backbone, lr: 1e-5}"]
        if foreign := [str(name) for name in own if name not in _OF_A_GROUP]:
            return [f"cannot set {', '.join(foreign)}; a group may set {', '.join(_OF_A_GROUP)}"]
        problems = self._wrong_values(own) or self.of_group(group)._schedule_conflicts()
        return [f"{name} {message}" for name, message in problems]
