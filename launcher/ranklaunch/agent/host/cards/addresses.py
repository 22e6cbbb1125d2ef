"""The addresses of the Ascend cards' own network ports."""

import ipaddress
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ranklaunch.agent.host.cards import system
from ranklaunch.errors import InputError
from ranklaunch.text import read_text

_SETTING = re.compile(r"(address|netmask|gateway)_([0-9]{1,9})\b\s*[=:]?(.*)", re.IGNORECASE)
_TOOL_ADDRESS = re.compile(r"^\s*(?:ipaddr|ipv6_address)[ \t]*:[ \t]*(\S+)", re.IGNORECASE | re.MULTILINE)


def card_addresses(hccn_conf: str, physical_ids: Sequence[int], env: Mapping[str, str]) -> dict[int, str]:
    """Addresses by physical id, from the file and then from hccn_tool. Cards without one are left out."""
    path = Path(hccn_conf)
    is_readable = os.access(path, os.R_OK)
    found = read_hccn_conf(path) if is_readable else {}
    # The file comes first because it is not certain which numbering the tool uses inside a container.
    if missing := [card for card in physical_ids if not found.get(card)]:
        with ThreadPoolExecutor(len(missing)) as pool:  # so that the time limits do not add up
            found.update(zip(missing, pool.map(lambda card: _ask_tool(card, env), missing), strict=True))
    if not is_readable and os.path.exists(path) and not all(found.values()):
        raise InputError(f"cannot read {path}, which holds the cards' addresses. Let this user read it.")
    return {card: found[card] for card in physical_ids if found[card]}


def read_hccn_conf(path: Path) -> dict[int, str]:
    """Every card that the file configures, with its address or ""."""
    return parse_hccn_conf(read_text(path), str(path))


def parse_hccn_conf(text: str, source: str) -> dict[int, str]:
    addresses: dict[int, str] = {}
    lines: dict[int, int] = {}
    # An input method's full-width letters would hide a line, and so would the mark of a second, joined file.
    plain = unicodedata.normalize("NFKC", text).replace("\ufeff", "")
    for number, line in enumerate(plain.split("\n"), 1):
        match = _SETTING.fullmatch(re.split("[#;]", line)[0].strip())
        if not match:
            continue
        card, value = int(match[2]), match[3].strip().strip("\"'").strip()
        known = addresses.setdefault(card, "")
        if match[1].lower() != "address" or not value:
            continue
        try:
            address = _address(value)
        except ValueError:
            raise InputError(
                f"{source}:{number}: {value!r} is not an IP address. "
                f"Write the address alone, as in address_{card}=192.168.100.101."
            ) from None
        if known and address and address != known:
            raise InputError(
                f"{source}:{number}: card {card} has the address {address} here, but {known} on line "
                f"{lines[card]}. Delete the line that `hccn_tool -i {card} -ip -g` does not confirm."
            )
        if address:
            addresses[card], lines[card] = address, number
    return addresses


def parse_tool_address(text: str) -> str:
    """The address in the output of `hccn_tool -ip -g`, or ""."""
    match = _TOOL_ADDRESS.search(text)
    try:
        return _address(match[1]) if match else ""
    except ValueError:
        return ""


def _ask_tool(card: int, env: Mapping[str, str]) -> str:
    for family in ((), ("-inet6",)):
        answer = system.run_tool("hccn_tool", "-i", str(card), "-ip", *family, "-g", env=env)
        if address := parse_tool_address(answer):
            return address
    return ""


def _address(text: str) -> str:
    address = ipaddress.ip_address(text)
    return "" if address.is_unspecified else str(address)
