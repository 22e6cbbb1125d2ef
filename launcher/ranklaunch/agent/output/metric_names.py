"""A bound on a rank's metric names, of which every one gets a row in the status and a chart."""

from collections.abc import Callable, Mapping

MAX_NAMES = 5_000
LONGEST_NAME = 250


class MetricNames:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._known: set[str] = set()

    def admit(self, values: Mapping[str, float]) -> dict[str, float]:
        """The values whose names are within the limits. A name that passed once always does."""
        return {name: value for name, value in values.items() if name in self._known or self._add(name)}

    def _add(self, name: str) -> bool:
        if len(name) > LONGEST_NAME:
            self._notify(f"a metric whose name has over {LONGEST_NAME} characters is not kept. Shorten it.")
        elif len(self._known) >= MAX_NAMES:
            self._notify(
                f"a rank has {MAX_NAMES:,} metric names, so further ones are not kept. "
                "Check whether a step or another changing value is part of the names."
            )
        else:
            self._known.add(name)
        return name in self._known
