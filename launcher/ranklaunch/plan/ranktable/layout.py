"""Which sets of cards HCCL can join, for each generation of chip."""

import re
from collections.abc import Mapping, Sequence

from ranklaunch.errors import InputError

_FAMILIES = {
    "910A": r"910|(ascend)?910(a|pro[ab]|premiuma)",
    "A2": r"a2|(ascend)?910b.*",
    "A3": r"a3|ascend910|(ascend)?910(c|_93.*)",  # npu-smi shows an A3 as plain "Ascend910"
}


def chip_family(chip: str) -> str | None:
    """One of 910A, A2 and A3, or None for a chip whose rules are not known."""
    name = "".join(chip.lower().split())
    return next((family for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, name)), None)


def needs_addresses(chip: str) -> bool:
    """Whether a table must give the cards' addresses even for a single server."""
    return chip_family(chip) == "910A"


def layout_allows(chip: str, physical_ids: Sequence[int], several_nodes: bool) -> bool:
    """Whether one node may use these cards. Rules between nodes are left to `check_layout`."""
    return _broken_rule(chip_family(chip), physical_ids, several_nodes) is None


def check_layout(chip: str, cards_by_node: Mapping[str, Sequence[int]]) -> list[str]:
    """Raises InputError for a forbidden layout of physical ids, and returns warnings about a poor one."""
    family = chip_family(chip)
    if family is None:
        return []
    nodes = {node: sorted(cards) for node, cards in cards_by_node.items() if cards}
    problems = [
        f"{node}: {chip} cannot use cards {_listed(cards)}: {rule}"
        for node, cards in nodes.items()
        if (rule := _broken_rule(family, cards, len(nodes) > 1))
    ]
    warnings = []
    if len({len(cards) for cards in nodes.values()}) > 1:
        counts = ", ".join(f"{node} has {len(cards)}" for node, cards in nodes.items())
        if family == "910A":
            problems.append(f"{counts}: {chip} needs as many cards on each server. Use equal counts.")
        else:
            warnings.append(f"{counts}: unequal numbers of cards make {chip} slower. Prefer equal counts.")
    if problems:
        raise InputError("\n".join(problems))
    if family == "A2" and len(nodes) == 1:
        [(node, cards)] = nodes.items()
        left, right = [card for card in cards if card < 8], [card - 8 for card in cards if card >= 8]
        # Not a refusal, because the environment can lift the limit.
        if left and right and left != right:
            warnings.append(
                f"{node}: cards {_listed(cards)} span both halves of a 16-card {chip} server, which over "
                "PCIe works only in pairs n and n+8. Choose such pairs, or set HCCL_INTRA_ROCE_ENABLE=1."
            )
    return warnings


def _broken_rule(family: str | None, cards: Sequence[int], several_nodes: bool) -> str | None:
    if family == "910A":
        if len(cards) not in (1, 2, 4, 8):
            return "a server takes part with 1, 2, 4 or 8 cards. Use one of these counts."
        if not several_nodes and len(cards) < 8 and len({card // 4 for card in cards}) > 1:
            return "2 or 4 cards must stay within 0-3 or within 4-7. Choose them from one of these groups."
    if family == "A2" and several_nodes and len(cards) > 8:
        return "each of several servers takes part with 1 to 8 cards. Use at most 8 on each."
    return None


def _listed(cards: Sequence[int]) -> str:
    return ", ".join(map(str, cards))
