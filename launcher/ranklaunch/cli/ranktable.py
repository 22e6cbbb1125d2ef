"""`launch ranktable`: make and check HCCL rank tables."""

import contextlib
import ipaddress
import os
import shutil
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click

from ranklaunch.agent.host.cards import Card, ascend_cards, card_addresses, read_hccn_conf
from ranklaunch.errors import InputError
from ranklaunch.plan import ranktable
from ranklaunch.plan.ranktable import Device, RankTable, Server
from ranklaunch.text import numbers_in, read_text

DEFAULT_HCCN_CONF = Path("/etc/hccn.conf")
_PATH = click.Path(path_type=Path, readable=False)


@click.group("ranktable")
def command() -> None:
    """Make or check an HCCL rank table."""


@command.command()
@click.argument("file", type=_PATH)
@click.option("--chip", metavar="NAME", help="Also apply this chip's layout rules: 910A, 910B3, A2, A3, ...")
def check(file: Path, chip: str | None) -> None:
    """Check a table of version 1.0, 1.2 or 2.0, or in the group_list form."""
    table = ranktable.parse_table(read_text(file), str(file))
    if not table.ready:
        raise InputError(
            f'{file}: its status is "initializing", so it is not usable yet. '
            'Wait until the platform has set it to "completed".'
        )
    remarks = [*table.remarks, *([] if chip is None else _check_for_chip(table, chip))]
    for remark in remarks:
        click.echo(f"{file}: {remark}", err=True)
    click.echo(f"{file}: valid, {_summary(table)}")


def _check_for_chip(table: RankTable, chip: str) -> list[str]:
    if ranktable.chip_family(chip) is None:
        return [f"no layout rules are known for {chip!r}, only for 910A, A2 (910B*) and A3."]
    if table.form == "2.0":
        raise InputError(f"version 2.0 is for the Ascend 950, not for {chip}. Use a table of version 1.0.")
    warnings = ranktable.check_layout(chip, _cards_by_node(table))
    if ranktable.needs_addresses(chip):
        for server in table.servers:
            addresses = {device.device_id: device.address for device in server.devices}
            where = f"the table, though {chip} needs them even on one server"
            _require_addresses(server.server_id, addresses, addresses, where)
    return warnings


@command.command()
@click.argument("file", type=_PATH, required=False)
@click.option("-o", "--output", type=_PATH, metavar="FILE", help="Write here instead of to stdout.")
@click.option("--form", type=click.Choice(ranktable.WRITABLE_FORMS), default="1.0", show_default=True)
@click.option("--devices", metavar="IDS", help="Physical ids on each server, as in 0-3,6. Default: all.")
@click.option("--hccn-conf", type=_PATH, help=f"This machine's card addresses. Default: {DEFAULT_HCCN_CONF}.")
@click.option("--server-id", metavar="ID", help="This machine's id in the table. Default: its host name.")
@click.option(
    "--server",
    "copies",
    metavar="ID=HCCN_CONF",
    multiple=True,
    help="A server and a copy of its hccn.conf, instead of this machine. Repeat it, in rank order.",
)
def make(
    file: Path | None,
    output: Path | None,
    form: str,
    devices: str | None,
    hccn_conf: Path | None,
    server_id: str | None,
    copies: tuple[str, ...],
) -> None:
    """Make a table for this machine, or for several servers. FILE is the same as -o."""
    if file and output:
        raise InputError("the output is named twice. Give either FILE or -o.")
    if copies and (hccn_conf or server_id is not None):
        raise InputError("--hccn-conf and --server-id describe this machine. Leave them out with --server.")
    wanted = None if devices is None else _parse_ids(devices)
    servers: list[Server] = []
    chip, inputs = "", []
    for copy in copies:
        name, _, path = (part.strip() for part in copy.partition("="))
        if not name or not path:
            raise InputError(f"--server {copy}: expected ID=HCCN_CONF, as in node1=copies/node1.conf.")
        inputs.append(Path(os.path.expanduser(path)))  # not every shell expands a ~ that follows =
        servers.append(_copied_server(name, inputs[-1], wanted, sum(len(each.devices) for each in servers)))
    if not copies:
        cards = ascend_cards(os.environ)
        chip, inputs = cards[0]["chip"] if cards else "", [hccn_conf or DEFAULT_HCCN_CONF]
        name = socket.gethostname() if server_id is None else server_id.strip()
        servers.append(_this_server(name, cards, hccn_conf, wanted))

    table = ranktable.make_table(servers, form)
    for warning in ranktable.check_layout(chip, _cards_by_node(table)):
        click.echo(warning, err=True)
    if form == "1.2" and not any(server.super_pod_id for server in table.servers):
        click.echo("The table has no super pod ids: only npu-smi on an A3 server gives them.", err=True)
    target = file or output
    if target is None or str(target) == "-":
        click.echo(table.text(), nl=False)
    else:
        _write(target, table.text(), inputs)
        click.echo(f"Wrote {target}: {_summary(table)}", err=True)


def _this_server(name: str, cards: list[Card], hccn_conf: Path | None, wanted: list[int] | None) -> Server:
    path = hccn_conf or DEFAULT_HCCN_CONF
    if hccn_conf and not os.access(path, os.R_OK):
        read_text(path)  # says why: only the default file may be missing
    by_id = {card["physical"]: card for card in cards}
    ids = wanted or sorted(by_id)
    if cards and (absent := [card for card in ids if card not in by_id]):
        raise InputError(
            f"{name} has no card {_listed(absent)}. Choose --devices among {_listed(sorted(by_id))}."
        )
    if not cards:
        ids = ids or (sorted(read_hccn_conf(path)) if os.path.exists(path) else [])
        if not ids:
            raise InputError(
                f"{name}: no Ascend card was found by npu-smi, in /dev or in {path}. Run this on an Ascend "
                "server, or give copies of the servers' files with --server ID=HCCN_CONF."
            )
        click.echo(f"npu-smi and /dev show no Ascend card here; going by {path}.", err=True)
    addresses = card_addresses(str(path), ids, os.environ)
    _require_addresses(name, ids, addresses, f"{path} or from hccn_tool")
    devices = tuple(
        Device(card, rank, addresses[card], by_id[card]["super_device_id"] if cards else None)
        for rank, card in enumerate(ids)
    )
    return Server(name, devices, _host_ip(name), by_id[ids[0]]["super_pod_id"] if cards else None)


def _copied_server(name: str, path: Path, wanted: list[int] | None, first_rank: int) -> Server:
    addresses = read_hccn_conf(path)
    ids = wanted or sorted(addresses)
    if not ids:
        raise InputError(f"{name}: {path} has no address_N line. Copy the server's {DEFAULT_HCCN_CONF}.")
    _require_addresses(name, ids, addresses, str(path))
    devices = tuple(Device(card, rank, addresses[card]) for rank, card in enumerate(ids, first_rank))
    return Server(name, devices, _host_ip(name))


def _require_addresses(node: str, ids: Iterable[int], addresses: Mapping[int, str], where: str) -> None:
    if missing := [card for card in ids if not addresses.get(card)]:
        raise InputError(
            f"{node}: no address for card {_listed(missing)} in {where}. Set one on that server, as root, "
            f"with `hccn_tool -i {missing[0]} -ip -s address IP netmask MASK`, "
            "or make the table with other --devices."
        )


def _host_ip(server_id: str) -> tuple[str, ...]:
    try:
        address = ipaddress.ip_address(server_id)
    except ValueError:
        return ()
    return () if address.is_unspecified else (server_id,)


def _parse_ids(text: str) -> list[int]:
    ids: list[int] = []
    for part in text.split(","):
        if (span := numbers_in(part, below=1000)) is None:
            raise InputError(
                f"--devices {text}: cannot read {part!r}. Give ids or rising ranges, as in 0-3,6."
            )
        if repeated := sorted(set(ids) & set(span)):
            raise InputError(f"--devices {text}: card {_listed(repeated)} is named twice. Name each once.")
        ids += span
    return sorted(ids)


def _write(target: Path, text: str, inputs: Sequence[Path]) -> None:
    """Replaces the file in one step, so that a failure leaves the old table whole."""
    real = Path(os.path.realpath(target))
    if str(real) in map(os.path.realpath, inputs):
        raise InputError(f"{target} is the file that the addresses come from. Name another for the table.")
    draft = real.parent / f".{real.name}.{os.getpid()}.tmp"
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            target.write_text(text)
            return
        draft.write_text(text)
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)
    except OSError as error:
        raise InputError(
            f"cannot write {target}: {error.strerror}. Name a file in a writable folder."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _cards_by_node(table: RankTable) -> dict[str, list[int]]:
    return {server.server_id: [device.device_id for device in server.devices] for server in table.servers}


def _summary(table: RankTable) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}" + ("" if count == 1 else "s")

    form = "group_list form" if table.form == "group_list" else f"version {table.form}"
    summary = f"{form}, {counted(table.rank_count, 'rank')}"
    if table.servers:
        summary += f" on {counted(len(table.servers), 'server')}"
    if pods := {server.super_pod_id for server in table.servers} - {None}:
        summary += f" in {counted(len(pods), 'super pod')}"
    return summary


def _listed(ids: Iterable[int]) -> str:
    return ", ".join(map(str, ids))
