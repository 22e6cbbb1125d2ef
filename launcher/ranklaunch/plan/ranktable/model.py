"""A checked rank table."""

import json
from dataclasses import dataclass, field
from typing import Any

from ranklaunch.errors import InputError

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Device:
    device_id: int  # physical
    rank: int
    address: str = ""
    super_device_id: str | None = None


@dataclass(frozen=True)
class Server:
    server_id: str
    devices: tuple[Device, ...]  # in rank order, once part of a table
    names: tuple[str, ...] = ()  # whatever else in the table may identify the machine
    super_pod_id: str | None = None


@dataclass(frozen=True)
class RankTable:
    form: str  # "1.0", "1.2", "group_list" or "2.0"
    ready: bool  # False while its status is "initializing"
    servers: tuple[Server, ...]  # in rank order; none for 2.0
    rank_count: int
    document: JsonObject = field(repr=False, hash=False)
    remarks: tuple[str, ...] = field(default=(), compare=False)  # what was forgiven or has no effect

    def text(self) -> str:
        """The table in its own form."""
        return _dump(self.document)

    def for_ranks(self) -> str:
        """The table as the ranks get it."""
        if not self.ready:
            raise InputError("the rank table is still initializing. Wait until its status is completed.")
        if self.form == "group_list":
            return _dump(server_list_document(self.servers, "1.0"))
        return self.text()


def server_list_document(servers: tuple[Server, ...], version: str) -> JsonObject:
    document: JsonObject = {
        "status": "completed",
        "version": version,
        "server_count": str(len(servers)),
        "server_list": [_server_entry(server, version) for server in servers],
    }
    pods: dict[str, list[JsonObject]] = {}
    for server in servers:
        if server.super_pod_id is not None:
            pods.setdefault(server.super_pod_id, []).append({"server_id": server.server_id})
    if pods and version == "1.2":
        document["super_pod_list"] = [
            {"super_pod_id": pod, "server_list": members} for pod, members in pods.items()
        ]
    return document


def _server_entry(server: Server, version: str) -> JsonObject:
    entry: JsonObject = {"server_id": server.server_id}
    if version == "1.2" and server.names:
        entry["host_ip"] = server.names[0]
    entry["device"] = []
    for device in server.devices:
        item = {"device_id": str(device.device_id), "device_ip": device.address, "rank_id": str(device.rank)}
        if not device.address:  # HCCL takes a missing one on a single server, but parses an empty one
            del item["device_ip"]
        if version == "1.2" and device.super_device_id is not None:
            item["super_device_id"] = device.super_device_id
        entry["device"].append(item)
    return entry


def _dump(document: JsonObject) -> str:
    return json.dumps(document, indent=2) + "\n"
