"""Servers and devices as a table lists them, and the rules that 1.0, 1.2 and group_list share."""

from collections.abc import Sequence
from dataclasses import dataclass

from ranklaunch.plan.ranktable.fields import Fields, canonical, check_unique, ip_version
from ranklaunch.plan.ranktable.model import Device, Server

_NAME_KEYS = ("host_ip", "pod_ip", "server_ip", "container_ip", "pod_name")
_LONGEST_SERVER_ID = 64


@dataclass
class DeviceEntry:
    """None stands for a value that is absent or was reported as wrong."""

    fields: Fields
    device_id: int | None
    address: str | None
    rank: int | None = None
    super_device_id: str | None = None


@dataclass
class ServerEntry:
    fields: Fields
    server_id: str | None
    devices: list[DeviceEntry]
    names: list[str]
    super_pod_id: str | None = None


def read_device(fields: Fields) -> DeviceEntry:
    return DeviceEntry(fields, fields.quoted_number("device_id"), fields.address("device_ip"))


def read_server(fields: Fields, devices: list[DeviceEntry]) -> ServerEntry:
    server_id = fields.text("server_id")
    if server_id and len(server_id) > _LONGEST_SERVER_ID:
        fields.problem("server_id", f"has {len(server_id)} characters. Use at most {_LONGEST_SERVER_ID}.")
    names = [fields.data[key] for key in _NAME_KEYS if fields.has(key)]
    return ServerEntry(
        fields, server_id, devices, [name.strip() for name in names if isinstance(name, str) and name.strip()]
    )


def check_devices(servers: Sequence[ServerEntry], addresses_required: bool) -> None:
    for server in servers:
        ids = [(device.fields, device.device_id) for device in server.devices]
        check_unique(ids, "device_id", "device id", "List each card of a server once.")

    devices = [device for server in servers for device in server.devices]
    addresses = [(device.fields, canonical(device.address)) for device in devices if device.address]
    check_unique(addresses, "device_ip", "address", "Give each card its own, as in its server's hccn.conf.")
    families = [(fields, version) for fields, address in addresses if (version := ip_version(address))]
    for fields, version in families:
        first, expected = families[0]
        if version != expected:
            fields.problem(
                "device_ip", f"is IPv{version}, but {first.path} has IPv{expected}. Use one family in a job."
            )
    for device in devices:
        if addresses_required and device.fields.is_blank("device_ip"):
            device.fields.problem(
                "device_ip",
                "no address, but cards on different servers need one to reach each other. "
                "Copy it from the server's /etc/hccn.conf.",
            )


def in_rank_order(entries: Sequence[ServerEntry]) -> tuple[Server, ...]:
    """The servers of a table in which no problem was found."""
    servers = []
    for entry in entries:
        assert entry.server_id is not None
        devices = []
        for device in entry.devices:
            assert device.device_id is not None and device.rank is not None
            devices.append(
                Device(device.device_id, device.rank, device.address or "", device.super_device_id)
            )
        devices.sort(key=lambda device: device.rank)
        names = tuple(dict.fromkeys(entry.names))
        servers.append(Server(entry.server_id, tuple(devices), names, entry.super_pod_id))
    return tuple(sorted(servers, key=lambda server: server.devices[0].rank))
