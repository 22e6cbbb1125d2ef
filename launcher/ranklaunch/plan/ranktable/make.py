"""Making a table."""

from collections.abc import Sequence
from dataclasses import replace

from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable.fields import Findings
from ranklaunch.plan.ranktable.group_list import group_list_document
from ranklaunch.plan.ranktable.model import RankTable, Server, server_list_document
from ranklaunch.plan.ranktable.parse import read_document

WRITABLE_FORMS = ("1.0", "1.2", "group_list")


def make_table(servers: Sequence[Server], form: str = "1.0") -> RankTable:
    """Checks as `parse_table` does, except that an address may be any text, such as a placeholder."""
    if form not in WRITABLE_FORMS:
        raise InputError(
            f"cannot make a rank table of form {form!r}. Use one of {', '.join(WRITABLE_FORMS)}."
        )
    ordered = [
        replace(server, devices=tuple(sorted(server.devices, key=lambda device: device.rank)))
        for server in servers
    ]
    ordered.sort(key=lambda server: [device.rank for device in server.devices])
    # A problem's place is an index into the list, so the message says which server each index is.
    source = f"the rank table for {', '.join(server.server_id for server in ordered) or 'no server'}"
    # group_list states no ranks, so they are checked as 1.0 before they are dropped.
    document = server_list_document(tuple(ordered), "1.2" if form == "1.2" else "1.0")
    table = read_document(document, source, Findings(verify_addresses=False))
    if form == "group_list":
        return read_document(group_list_document(table.servers), source, Findings(verify_addresses=False))
    return table
