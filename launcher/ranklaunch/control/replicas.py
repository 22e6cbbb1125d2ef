"""Whether the ranks really trained one model together."""

from __future__ import annotations


class ReplicaCheck:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.digests: dict[int, tuple[str, str]] = {}  # by rank: basis, digest
        self.joined: set[int] = set()
        self.training: set[int] = set()

    def verdict(self) -> str:
        if self._world_size > 1 and self.training - self.joined:
            return "unchecked"  # equal weights would only show that they did the same work
        if len(self.digests) < self._world_size or len({basis for basis, _ in self.digests.values()}) != 1:
            return "unchecked"
        return "identical" if len(self.groups()) == 1 else "diverged"

    def groups(self) -> list[list[int]]:
        """Ranks with equal weights."""
        groups: dict[tuple[str, str], list[int]] = {}
        for rank in sorted(self.digests):
            groups.setdefault(self.digests[rank], []).append(rank)
        return list(groups.values())

    def each_trains_alone(self) -> bool:
        return self._world_size > 1 and len(self.training) == self._world_size and not self.joined
