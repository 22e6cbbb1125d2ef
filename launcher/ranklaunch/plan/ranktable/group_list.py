"""The form that ModelArts writes: groups of instances (pods), whose ranks are implied."""

import re

from ranklaunch.plan.ranktable.entries import ServerEntry, check_devices, read_device, read_server
from ranklaunch.plan.ranktable.fields import Fields, check_unique
from ranklaunch.plan.ranktable.model import JsonObject, Server


def read_group_list(top: Fields) -> list[ServerEntry]:
    stated = top.quoted_number("group_count")
    groups = top.objects("group_list")
    if not groups:
        return []
    top.check_count("group_count", stated, len(groups), "group_list")
    instances = [instance for group in groups for instance in _instances(group)]
    names = [(instance.fields, name) for name, instance in instances]
    check_unique(names, "pod_name", "pod name", "Give each instance a name of its own.")

    merged: dict[str, ServerEntry] = {}
    for _, instance in instances:
        server = merged.setdefault(instance.server_id or instance.fields.path, instance)
        if server is not instance:
            server.devices += instance.devices
            server.names += instance.names
    servers = [server for server in merged.values() if server.devices]
    if not servers:
        top.problem("group_list", "holds no device. List each instance's cards under devices.")
    for rank, device in enumerate(device for server in servers for device in server.devices):
        device.rank = rank
    check_devices(servers, addresses_required=len(servers) > 1)
    return servers


def _instances(group: Fields) -> list[tuple[str | None, ServerEntry]]:
    """A group's instances with their pod names, in rank order."""
    instance_count, device_count = group.quoted_number("instance_count"), group.quoted_number("device_count")
    instances = []
    # A job's pods without cards form a group too, whose lists may be empty or null.
    for fields in group.objects("instance_list", required=device_count != 0):
        devices = [read_device(device) for device in fields.objects("devices", required=False)]
        instances.append((fields.text("pod_name"), read_server(fields, devices)))
    if instances:
        group.check_count("instance_count", instance_count, len(instances), "instance_list")
        devices_listed = sum(len(instance.devices) for _, instance in instances)
        group.check_count("device_count", device_count, devices_listed, "the group")
    # ModelArts ends each name with "-INDEX". Digits that end a random suffix ("pod-x7k41") are no index.
    indexes = [int(end[1]) for name, _ in instances if (end := re.search("-([0-9]{1,20})$", name or ""))]
    if len(indexes) < len(instances):
        return instances
    return [instances[position] for position in sorted(range(len(instances)), key=indexes.__getitem__)]


def group_list_document(servers: tuple[Server, ...]) -> JsonObject:
    """One instance for each of the servers, which are in rank order."""
    instances = [
        {
            "pod_name": f"worker-{index}",
            "server_id": server.server_id,
            "devices": [
                {"device_id": str(device.device_id), "device_ip": device.address} for device in server.devices
            ],
        }
        for index, server in enumerate(servers)
    ]
    group = {
        "group_name": "hccl_world_group",
        "instance_count": str(len(servers)),
        "device_count": str(sum(len(server.devices) for server in servers)),
        "instance_list": instances,
    }
    return {"status": "completed", "group_count": "1", "group_list": [group]}
