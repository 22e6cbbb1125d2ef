"""Version 2.0 (Ascend 950): a list of ranks, each with its addresses on every network layer."""

import re

from ranklaunch.plan.ranktable.fields import Fields, canonical, check_ranks, check_unique, ip_version, shown


def check_rank_list(top: Fields) -> int:
    """Returns the number of ranks."""
    stated = top.integer("rank_count", low=1)
    ranks = top.objects("rank_list")
    if ranks:
        top.check_count("rank_count", stated, len(ranks), "rank_list")
    check_ranks([(rank, rank.integer("rank_id")) for rank in ranks])
    own_addresses: list[tuple[Fields, str | None]] = []
    for rank in ranks:
        rank.integer("local_id", high=64)
        rank.integer("device_id", high=64)
        for key in ("device_port", "host_port"):
            rank.integer(key, required=False, low=1, high=65535)
        levels = rank.objects("level_list")
        layers = [(level, level.integer("net_layer", high=7)) for level in levels]
        check_unique(layers, "net_layer", "layer", "Describe each layer of a rank once.")
        for level, layer in layers:
            own_addresses += _check_level(level, layer)
    check_unique(own_addresses, "addr", "address", "Give each card's port its own.")
    return len(ranks)


def _check_level(level: Fields, layer: int | None) -> list[tuple[Fields, str | None]]:
    """Returns the addresses that must not repeat, each named with its network."""
    network = level.text("net_instance_id")
    level.word("net_type", ("TOPO_FILE_DESC",) if layer == 0 else ("TOPO_FILE_DESC", "CLOS"))
    level.text("net_attr", required=False)
    own: list[tuple[Fields, str | None]] = []
    for entry in level.objects("rank_addr_list"):
        address = _address(entry)
        entry.text("plane_id", required=False)
        ports = entry.items("ports")
        for index, port in enumerate(ports):
            if not isinstance(port, str):
                entry.problem(f"ports[{index}]", f'must be a string, not {shown(port)}. Write "DIE/PORT".')
        if address and "d2h" not in ports:  # "d2h" is a port of the host, which its ranks may share
            own.append((entry, f"{address} in layer {layer} of {network}"))
    return own


def _address(entry: Fields) -> str | None:
    kind, address = entry.word("addr_type", ("EID", "IPV4", "IPV6")), entry.text("addr")
    if kind is None or address is None:
        return None
    if kind == "EID" and re.fullmatch("[0-9a-fA-F]{32}", address.replace(":", "")):
        return address.replace(":", "").lower()
    if kind == f"IPV{ip_version(address)}":
        return canonical(address)
    entry.problem("addr", f"{shown(address)} is not an {kind} address. Correct it or its addr_type.")
    return None
