"""The plan that a run would get, without starting any training."""

import asyncio
import os
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import replace

from ranklaunch.agent.host import cards as node_cards
from ranklaunch.cluster.interface import Target
from ranklaunch.cluster.ray_cluster import RayCluster
from ranklaunch.driver import tables
from ranklaunch.driver.polling import Listener
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.frameworks import framework_of
from ranklaunch.plan import binding, cards, placement
from ranklaunch.plan.binding import Node, Plan
from ranklaunch.plan.ranktable import Server
from ranklaunch.spec.limits import MAX_RANKS
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.spec.secrets import Secrets

_CARD_KINDS: tuple[tuple[Device, str], ...] = (("ascend", "NPU"), ("gpu", "GPU"))


def preview(spec: JobSpec, target: Target, tell: Callable[[str], None]) -> Plan:
    if target.address or target.hosts:
        setup = ", runs `setup` there" if spec.setup else ""
        tell(f"this dry run contacts the nodes{setup} and looks at their cards; it starts no rank")
        return asyncio.run(_ask_the_nodes(spec, target, tell))
    return _without_ray(spec, tell)


async def _ask_the_nodes(spec: JobSpec, target: Target, tell: Callable[[str], None]) -> Plan:
    cluster = RayCluster(target)
    secrets = Secrets.of(spec)
    listener = Listener(tell=tell, warn=lambda text: tell(secrets.hide(text)), environment=secrets.add_from)
    group = WorkerGroup(spec, cluster, listener)
    try:
        await group.assemble(stages_inputs=False)
        return group.plan
    finally:
        await group.release()
        await cluster.close()


def _without_ray(spec: JobSpec, tell: Callable[[str], None]) -> Plan:
    """This machine is the first node. What it cannot know of other nodes, or of absent cards, is marked."""
    env = dict(os.environ) | spec.env
    found = {"ascend": node_cards.ascend_cards(env), "gpu": node_cards.gpu_cards(env), "cpu": []}
    host = socket.gethostname()
    visible = {  # as Ray counts them: a mask can hide every card
        resource: len(cards.inventory(host, kind, found[kind], 0, env.get(cards.MASK_VARIABLE[kind])).cards)
        for kind, resource in _CARD_KINDS
        if found[kind]
    }
    here = placement.Offer("", host, "127.0.0.1", visible)
    path = tables.table_file(spec, env)
    table = tables.read_table(path) if path else None
    if table:
        table.for_ranks()  # refuses one that is still initializing
    device, reason = placement.choose_device(spec, [here], table)
    tell(f"device: {device} ({framework_of(spec).collectives(device)}); {reason}")
    if spec.setup:
        tell("setup is not run, so what it changes is not shown")
    python = shutil.which(spec.python) or spec.python if spec.python else sys.executable
    counts = placement.ranks_by_node(spec, table, 1)
    nodes = []
    for index, count in enumerate(counts):
        host = f"<node {index}>" if index else here.host
        address = f"<address of node {index}>" if len(counts) > 1 else here.address
        cpus = sorted(os.sched_getaffinity(0))
        folder = os.path.dirname(python)
        node = Node(host, address, count, cpus, env, python, folder, spec.workdir, "<scratch>")
        if device != "cpu":
            server = table.servers[index] if table else None
            # This shell's mask does not reach other nodes.
            mask = (spec.env if index else env).get(cards.MASK_VARIABLE[device])
            own = [] if index else found[device]
            inventory = cards.inventory(host, device, own, _assumed_cards(spec, count, server), mask)
            chosen = inventory.choose(count, inventory.asked_for(spec, server), several_nodes=len(counts) > 1)
            for warning in inventory.warnings(chosen):
                tell(warning)
            node = replace(node, cards=inventory.with_idle_cpus(chosen, cpus))
        if device == "ascend" and not table and binding.wants_table(spec):
            is_known = not index and (bool(found[device]) or os.path.exists(spec.ascend.hccn_conf))
            if not index and not is_known:
                tell(f"{spec.ascend.hccn_conf} does not exist, so the cards' addresses are left open")
            node = _with_addresses(spec, node, is_known)
        nodes.append(node)
    if device != "cpu" and not found[device]:
        tell(f"this machine has no {device} card, so the cards shown are assumed")
    plan = binding.bind(spec, device, nodes, table)
    for warning in plan.warnings:
        tell(warning)
    return plan


def _assumed_cards(spec: JobSpec, ranks: int, server: Server | None) -> int:
    named = [entry.device_id for entry in server.devices] if server else spec.resources.devices or []
    return min(max([ranks, *(card + 1 for card in named)]), MAX_RANKS)


def _with_addresses(spec: JobSpec, node: Node, is_known: bool) -> Node:
    ids = [card["physical"] for card in node.cards.values()]
    if is_known:
        return replace(node, card_addresses=node_cards.card_addresses(spec.ascend.hccn_conf, ids, node.env))
    host = node.host.strip("<>")
    return replace(node, card_addresses={card: f"<address of card {card} on {host}>" for card in ids})
