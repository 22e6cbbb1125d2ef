"""Versions 1.0 and 1.2: a list of servers, which 1.2 may group into super pods."""

from ranklaunch.plan.ranktable.entries import (
    DeviceEntry,
    ServerEntry,
    check_devices,
    read_device,
    read_server,
)
from ranklaunch.plan.ranktable.fields import Fields, check_ranks, check_unique, shown


def read_server_list(top: Fields, version: str) -> list[ServerEntry]:
    stated = top.quoted_number("server_count", required=version == "1.0")
    servers = []
    for fields in top.objects("server_list"):
        fields.address("host_ip")
        servers.append(read_server(fields, [_device(device) for device in fields.objects("device")]))
    if not servers:
        return []
    top.check_count("server_count", stated, len(servers), "server_list")
    ids = [(server.fields, server.server_id) for server in servers]
    check_unique(ids, "server_id", "server id", "List each server once, under an id of its own.")
    check_ranks([(device.fields, device.rank) for server in servers for device in server.devices])
    _check_interleaving(servers)

    one_super_pod = False
    if version == "1.2":
        one_super_pod = _read_super_pods(top, servers)
    elif top.data.get("super_pod_list"):
        top.findings.remarks.append('super_pod_list belongs to version "1.2" and was not checked.')
    check_devices(servers, addresses_required=len(servers) > 1 and not one_super_pod)
    return servers


def _device(fields: Fields) -> DeviceEntry:
    device = read_device(fields)
    device.rank = fields.quoted_number("rank_id")
    super_device_id = fields.quoted_number("super_device_id", required=False)
    device.super_device_id = None if super_device_id is None else str(super_device_id)
    fields.address("backup_device_ip")
    for key in ("device_port", "host_port", "backup_device_port"):
        fields.quoted_number(key, required=False, low=1, high=65535)
    return device


def _check_interleaving(servers: list[ServerEntry]) -> None:
    ranks = [[device.rank for device in server.devices if device.rank is not None] for server in servers]
    used = sorted(rank for own in ranks for rank in own)
    if used != list(range(sum(len(server.devices) for server in servers))):
        return  # the duplicate or gap is the cause, and has been reported
    for server, own in zip(servers, ranks, strict=True):
        if own and max(own) - min(own) >= len(own):
            server.fields.problem(
                "device",
                f"the ranks {', '.join(map(str, sorted(own)))} are interleaved with another server's. "
                "Give each server consecutive ranks.",
            )


def _read_super_pods(top: Fields, servers: list[ServerEntry]) -> bool:
    """Sets each server's super pod, and tells whether all may be in the same one."""
    pods = [(pod, pod.text("super_pod_id")) for pod in top.objects("super_pod_list", required=False)]
    if not pods:
        for server in servers:
            _check_super_device_ids([server])
        # HCCL then asks the cards for their super pod, so the table cannot tell.
        return all(device.super_device_id for server in servers for device in server.devices)

    check_unique(pods, "super_pod_id", "super pod id", "Put all servers of a super pod in one entry.")
    position = {server.server_id: index for index, server in enumerate(servers)}
    mentions: list[tuple[Fields, str | None]] = []
    for pod, pod_id in pods:
        members = set()
        for member in pod.objects("server_list"):
            server_id = member.text("server_id")
            mentions.append((member, server_id))
            if server_id is not None and server_id in position:
                members.add(position[server_id])
                servers[position[server_id]].super_pod_id = pod_id
            elif server_id is not None:
                member.problem("server_id", f"{shown(server_id)} is not in server_list. Use an id from it.")
        if members and max(members) - min(members) >= len(members):
            pod.problem("server_list", "these servers are apart in the top server_list. List them together.")
        _check_super_device_ids([servers[index] for index in sorted(members)])
    check_unique(mentions, "server_id", "server", "A server belongs to one super pod; list it once.")
    mentioned = {server_id for _, server_id in mentions}
    for server in servers:
        if server.server_id is not None and server.server_id not in mentioned:
            server.fields.problem(
                "server_id", f"{shown(server.server_id)} is in no super pod. Add it to super_pod_list."
            )
    return len(pods) == 1


def _check_super_device_ids(servers: list[ServerEntry]) -> None:
    devices = [device for server in servers for device in server.devices]
    remedy = "Use the SDID that `npu-smi info -t spod-info -i NPU -c CHIP` prints."
    ids = [(device.fields, device.super_device_id) for device in devices]
    check_unique(ids, "super_device_id", "super device id", remedy)
    if any(device.super_device_id for device in devices):
        for device in devices:
            if device.fields.is_blank("super_device_id"):
                device.fields.problem(
                    "super_device_id", f"is missing, though its neighbours have one. {remedy}"
                )
