"""The Ascend cards of this node."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ranklaunch.agent.host.cards import npu_smi, system
from ranklaunch.agent.host.cards.npu_smi import Chip
from ranklaunch.wire.cards import Card, bare_card


def ascend_cards(env: Mapping[str, str]) -> list[Card]:
    """Every mounted card in logical order, whatever the masks in `env` say. Each die of an A3 is a card."""
    chips = mounted_chips(env)
    if not chips:
        return [bare_card(*ids) for ids in enumerate(system.device_files("davinci"))]

    order = sorted(chips)
    # Logical ids count the mounted cards from 0, so npu-smi's are trusted only if they do.
    if {chip.logical for chip in chips.values()} == set(range(len(chips))):
        order.sort(key=lambda physical: chips[physical].logical or 0)

    def describe(logical: int, physical: int) -> Card:
        chip = chips[physical]
        card = bare_card(logical, physical)
        card["chip"], card["health"], card["holders"] = chip.name, chip.health, chip.holders
        card["cpus"] = system.cpus_near(chip.bus_id)
        if chip.name == "Ascend910" or chip.name.removeprefix("Ascend").startswith("910_93"):  # A3
            where = ("-i", str(chip.npu), "-c", str(chip.number))
            answer = system.run_tool("npu-smi", "info", "-t", "spod-info", *where, env=env)
            card["super_device_id"], card["super_pod_id"] = npu_smi.parse_super_pod(answer)
        return card

    with ThreadPoolExecutor(len(order)) as pool:  # so that the time limits do not add up
        return list(pool.map(describe, range(len(order)), order))


def mounted_chips(env: Mapping[str, str]) -> dict[int, Chip]:
    """By physical id."""
    chips, mounted = _list_chips(env), system.device_files("davinci")
    ids = [chip.physical for chip in chips if chip.physical is not None]
    if len(set(ids)) < len(chips):
        # Older generations state no physical id. Their NPU number is usually it, but can be a slot.
        ids = [chip.npu for chip in chips]
        if len(mounted) == len(chips):
            ids = mounted
        elif len(set(ids)) < len(chips):
            ids = list(range(len(chips)))
    found = dict(zip(ids, chips, strict=True))
    if mounted and set(mounted) < set(found):  # a container that sees more than it was given
        return {physical: found[physical] for physical in mounted}
    return found


def _list_chips(env: Mapping[str, str]) -> list[Chip]:
    chips = npu_smi.parse_info(system.run_tool("npu-smi", "info", env=env))
    mapping = npu_smi.parse_mapping(system.run_tool("npu-smi", "info", "-m", env=env))
    mapped = {(chip.npu, chip.number): chip for chip in mapping}
    for chip in chips:
        if twin := mapped.get((chip.npu, chip.number)):
            chip.logical = twin.logical
            if chip.physical is None:
                chip.physical = twin.physical
    return sorted(chips or mapping, key=lambda chip: (chip.npu, chip.number))
