"""Parsers for the output of npu-smi."""

import re
from dataclasses import dataclass, field

from ranklaunch.wire.cards import holder


@dataclass
class Chip:
    """npu-smi addresses a chip by NPU and chip number; an A3 NPU has two chips."""

    npu: int
    number: int
    name: str
    physical: int | None = None
    logical: int | None = None
    health: str = ""
    bus_id: str = ""
    holders: list[str] = field(default_factory=list)
    busy_percent: int | None = None
    used_mib: int | None = None


def parse_info(text: str) -> list[Chip]:
    """`npu-smi info`: two rows for each chip, then a table of processes."""
    chips: dict[tuple[int, int], Chip] = {}
    has_physical = in_processes = False
    upper_row: tuple[int, str, str] | None = None
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        words = cells[0].split()
        if len(cells) < 3 or not words:
            continue
        if (first := _number(words[0])) is None:
            # Inference cards have a column "Device" in the same place, which is another number.
            has_physical |= "phy-id" in cells[0].lower()
            in_processes |= "process id" in line.lower()
        elif in_processes:
            chip = chips.get((first, _number(words[-1]) or 0))
            if chip and cells[1].isdecimal():
                chip.holders.append(holder(cells[1], cells[2]))
        elif upper_row is None:
            upper_row = (first, " ".join(words[1:]), cells[1])
        else:
            npu, name, health = upper_row
            physical = _number(words[1]) if has_physical and len(words) > 1 else None
            chip = chips[npu, first] = Chip(npu, first, name, physical, health=health, bus_id=cells[1])
            chip.busy_percent = _number(cells[2].partition(" ")[0])
            # The last memory is the HBM, on the cards that have one.
            memories = re.findall(r"([0-9]+) */ *[1-9][0-9]*", cells[2])
            chip.used_mib = _number(memories[-1]) if memories else None
            upper_row = None
    return list(chips.values())


def parse_mapping(text: str) -> list[Chip]:
    """`npu-smi info -m`, whose columns differ between generations."""
    chips = []
    header: list[str] = []
    for line in text.splitlines():
        cells = re.split(r"\s{2,}|\t", line.strip())
        if cells[0].lower() == "npu id":
            header = [cell.lower() for cell in cells]
            continue
        row = dict(zip(header, cells, strict=False))
        npu, number = _number(row.get("npu id", "")), _number(row.get("chip id", ""))
        name = row.get("chip name", "")
        if npu is not None and number is not None and name.lower() != "mcu":
            physical, logical = _number(row.get("chip phy-id", "")), _number(row.get("chip logic id", ""))
            # As `npu-smi info` spells it: "Ascend 910A" is "910A", but an A3 is "Ascend910".
            name = re.sub(r"^Ascend(?!910$)", "", name.replace(" ", "").strip("-"))
            chips.append(Chip(npu, number, name, physical, logical))
    return chips


def parse_super_pod(text: str) -> tuple[str | None, str | None]:
    """`npu-smi info -t spod-info`: the super device id and the super pod id."""

    def value(label: str) -> str | None:
        match = re.search(rf"\b{label}[ \t]*:[ \t]*([0-9]+)\b", text, re.IGNORECASE)
        return match[1] if match else None

    return value("SDID"), value("Super Pod ID")


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 20 else None
