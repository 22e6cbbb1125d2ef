"""Choosing a node's cards for a job.

Three numberings meet here. Masks and `resources.devices` hold logical ids, which count the mounted
cards from 0. Rank tables hold physical ids. `DEVICE_ID` is the position within the job's mask.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ranklaunch.errors import LaunchError
from ranklaunch.plan.ranktable import Server, layout_allows
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.wire.cards import Card, bare_card

MASK_VARIABLE = {"ascend": "ASCEND_RT_VISIBLE_DEVICES", "gpu": "CUDA_VISIBLE_DEVICES"}


class CardsHeld(LaunchError):
    """There are enough, but not enough are free."""


@dataclass(frozen=True)
class Inventory:
    """The cards that a job may use on one node, by their entry in a mask."""

    host: str
    device: Device
    cards: Mapping[str, Card]
    mask: str | None

    def asked_for(self, spec: JobSpec, server: Server | None) -> list[str]:
        """The cards that a table's server or else the spec names, if any."""
        if server is None:
            return [str(card) for card in spec.resources.devices or ()]
        physical_ids = [device.device_id for device in server.devices]
        entries = {card["physical"]: entry for entry, card in self.cards.items()}
        if missing := [str(card) for card in physical_ids if card not in entries]:
            raise LaunchError(
                f"the rank table gives {self.host} card {', '.join(missing)}, but its usable cards have the "
                f"physical ids {', '.join(map(str, entries)) or '(none)'}. Correct the "
                f"table{self._or_the_mask()}."
            )
        return [entries[card] for card in physical_ids]

    def choose(
        self,
        count: int,
        asked: Sequence[str] = (),
        preferred: Sequence[str] = (),
        claimed: Mapping[str, str] | None = None,
        several_nodes: bool = False,
    ) -> list[str]:
        """`count` cards in mask order: from `asked` if given, idle and `preferred` ones first."""
        if unknown := [entry for entry in asked if entry not in self.cards]:
            raise LaunchError(
                f"resources.devices names card {', '.join(unknown)}, but {self.host} offers "
                f"{', '.join(self.cards) or 'none'}. Correct resources.devices{self._or_the_mask()}."
            )
        pool = list(asked or self.cards)
        # Processes can share a GPU; an Ascend card serves one training process.
        held = {
            entry: self.holders(entry) for entry in pool if self.device == "ascend" and self.holders(entry)
        }
        held |= claimed or {}
        free = [entry for entry in pool if entry not in held]
        if len(free) < count:
            reasons = "".join(f"; card {entry} is held by {held[entry]}" for entry in pool if entry in held)
            remedy = (
                "Wait for the holders or end them, or choose others" if reasons else "Ask for fewer ranks"
            )
            raise (CardsHeld if len(pool) >= count else LaunchError)(
                f"wanted {count} {self.device} card(s) on {self.host}; available: {len(free)}{reasons}. "
                f"{remedy} in resources{self._or_the_mask()}."
            )
        free.sort(key=lambda entry: (bool(self.holders(entry)), entry not in preferred, _mask_order(entry)))
        choices = itertools.islice(itertools.combinations(free, count), 1000)
        allowed = (choice for choice in choices if self._layout_allows(choice, several_nodes))
        return sorted(next(allowed, free[:count]), key=_mask_order)

    def with_idle_cpus(self, chosen: Sequence[str], allowed: Sequence[int]) -> dict[str, Card]:
        """The chosen cards. CPUs that are near none of the node's cards are shared out among all of them."""
        groups = Counter(sorted(tuple(card["cpus"]) for card in self.cards.values()))
        idle = [] if () in groups else sorted(set(allowed).difference(*groups))
        size, rest = len(idle) // max(1, len(self.cards)), iter(idle)
        more = {near: [*near, *itertools.islice(rest, size * count)] for near, count in groups.items()}
        return {e: self.cards[e] | {"cpus": more[tuple(self.cards[e]["cpus"])]} for e in chosen}

    def warnings(self, chosen: Sequence[str]) -> Iterator[str]:
        for entry in chosen:
            if self.holders(entry):
                yield f"card {entry} on {self.host} is also used by {self.holders(entry)}"
            if (health := self.cards[entry]["health"]) not in ("", "OK"):
                yield f"card {entry} on {self.host} reports the health {health}"

    def holders(self, entry: str) -> str:
        return ", ".join(self.cards[entry]["holders"])

    def _layout_allows(self, choice: Sequence[str], several_nodes: bool) -> bool:
        cards = [self.cards[entry] for entry in choice]
        return layout_allows(cards[0]["chip"], [card["physical"] for card in cards], several_nodes)

    def _or_the_mask(self) -> str:
        return "" if self.mask is None else f", or widen {MASK_VARIABLE[self.device]}={self.mask}"


def inventory(host: str, device: Device, found: Sequence[Card], declared: int, mask: str | None) -> Inventory:
    """Where no tool finds cards, the mask or else the number that Ray declares is believed."""
    known = {str(card["logical"]): card for card in found}
    if mask is None:
        return Inventory(host, device, known or {str(i): bare_card(i, i) for i in range(declared)}, None)
    cards = {}
    for position, entry in enumerate(filter(None, (entry.strip() for entry in mask.split(",")))):
        by_uuid = (card for card in found if card["uuid"].startswith(entry))
        if card := known.get(entry) or next(by_uuid, None):
            cards[str(card["logical"])] = card
        elif entry.isdecimal() and not found:
            cards[entry] = bare_card(int(entry), int(entry))
        elif entry.startswith(("GPU-", "MIG-")):
            cards[entry] = bare_card(position, position)
    return Inventory(host, device, dict(sorted(cards.items(), key=lambda item: _mask_order(item[0]))), mask)


def share_cpus(cards: Sequence[Card], allowed: Sequence[int]) -> list[tuple[int, ...]]:
    """For each card, an equal share of the CPUs near it. Empty, so unbound, where they are too few."""
    usable = set(allowed)
    near = [tuple(cpu for cpu in card["cpus"] if cpu in usable) for card in cards]
    if not all(near):
        near = [tuple(allowed)] * len(cards)
    shares = []
    for index, cpus in enumerate(near):
        size, position = len(cpus) // near.count(cpus), near[:index].count(cpus)
        shares.append(cpus[position * size : (position + 1) * size])
    return shares


def _mask_order(entry: str) -> tuple[int, str]:
    return len(entry), entry
