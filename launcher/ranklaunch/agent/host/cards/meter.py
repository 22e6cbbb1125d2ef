"""How busy and how full a node's cards are."""

import re
from collections.abc import Mapping

from ranklaunch.agent.host.cards import ascend, gpu, npu_smi, system
from ranklaunch.wire.events import Usage

_MISSES = 3  # in a row; a tool that hangs must not pile up


class CardMeter:
    def __init__(self, device: str, env: Mapping[str, str]) -> None:
        self._device, self._env = device, env
        self._physical_ids: dict[tuple[int, int], int] = {}  # by NPU and chip number
        self._misses = 0

    def read(self, cards: list[int]) -> dict[int, Usage]:
        """By physical id, from one call of the vendor's tool."""
        found = {} if self._misses >= _MISSES else self._ascend() if self._device == "ascend" else self._gpu()
        self._misses = 0 if found else self._misses + 1
        figures = ((card, *found.get(card, (None, None))) for card in cards)
        return {
            card: {"card_percent": percent, "card_memory_bytes": None if mib is None else mib << 20}
            for card, percent, mib in figures
        }

    def _ascend(self) -> dict[int, tuple[int | None, int | None]]:
        if self._physical_ids:
            chips = npu_smi.parse_info(system.run_tool("npu-smi", "info", env=self._env))
        else:
            mounted = ascend.mounted_chips(self._env)
            self._physical_ids = {(chip.npu, chip.number): card for card, chip in mounted.items()}
            chips = list(mounted.values())
        return {
            self._physical_ids[chip.npu, chip.number]: (chip.busy_percent, chip.used_mib)
            for chip in chips
            if (chip.npu, chip.number) in self._physical_ids
        }

    def _gpu(self) -> dict[int, tuple[int | None, int | None]]:
        rows = gpu.query("gpu", "index,utilization.gpu,memory.used", self._env)
        return {int(index): (_amount(busy), _amount(used)) for index, busy, used in rows if index.isdecimal()}


def _amount(cell: str) -> int | None:
    """Of `45 %` or `123 MiB`."""
    match = re.match("[0-9]+", cell)
    return int(match[0]) if match else None
