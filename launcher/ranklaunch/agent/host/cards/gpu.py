"""The NVIDIA GPUs of this node."""

from collections.abc import Mapping

from ranklaunch.agent.host.cards import system
from ranklaunch.wire.cards import Card, bare_card, holder


def gpu_cards(env: Mapping[str, str]) -> list[Card]:
    """Every mounted GPU in PCI order (CUDA's, under CUDA_DEVICE_ORDER=PCI_BUS_ID), whatever masks say."""
    cards = []
    for index, uuid, bus_id, name in query("gpu", "index,uuid,pci.bus_id,name", env):
        if index.isdecimal():
            card = bare_card(int(index), int(index))
            card["chip"], card["uuid"], card["cpus"] = name, uuid, system.cpus_near(bus_id)
            cards.append(card)
    if not cards:
        return [bare_card(*ids) for ids in enumerate(system.device_files("nvidia"))]

    by_uuid = {card["uuid"]: card for card in cards if card["uuid"]}
    for uuid, pid, program in query("compute-apps", "gpu_uuid,pid,process_name", env):
        if uuid in by_uuid and pid.isdecimal():
            by_uuid[uuid]["holders"].append(holder(pid, program.rpartition("/")[2]))
    return sorted(cards, key=lambda card: card["logical"])


def query(subject: str, fields: str, env: Mapping[str, str]) -> list[list[str]]:
    text = system.run_tool("nvidia-smi", f"--query-{subject}={fields}", "--format=csv,noheader", env=env)
    return parse_rows(text, len(fields.split(",")))


def parse_rows(text: str, width: int) -> list[list[str]]:
    """nvidia-smi's CSV, which has no quoting: only the last field may hold commas. [N/A] reads as ""."""
    rows = [[cell.strip() for cell in line.split(",", width - 1)] for line in text.splitlines()]
    return [["" if cell.startswith("[") else cell for cell in row] for row in rows if len(row) == width]
