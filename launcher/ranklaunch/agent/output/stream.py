"""One output stream of a process: secrets masked, and whole lines for those who read along."""

import os
from collections.abc import Mapping

_LONGEST_LINE = 1 << 16
_BAR_ENDS = (b"it/s]", b"s/it]")  # tqdm ends a bar's line only when it draws the next


class OutputStream:
    def __init__(self, markers: Mapping[str, str]) -> None:
        self._markers = {os.fsencode(secret): marker.encode() for secret, marker in markers.items()}
        self._held = b""
        self._open_line = b""

    def mask(self, data: bytes, last: bool) -> bytes:
        """The bytes that may leave. An end that could be the start of a secret waits for more."""
        data, self._held = self._held + data, b""
        for secret, marker in self._markers.items():
            data = data.replace(secret, marker)
        if not last:
            self._held = max((_begun(secret, data) for secret in self._markers), key=len, default=b"")
        return data[: len(data) - len(self._held)]

    def whole_lines(self, data: bytes, last: bool) -> str:
        data = self._open_line + data
        is_whole = last or data.rstrip(b" ").endswith(_BAR_ENDS)
        end = len(data) if is_whole else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._open_line = data[end:][-_LONGEST_LINE:]
        return data[:end].decode(errors="replace")


def _begun(secret: bytes, data: bytes) -> bytes:
    """The longest end of the data with which the secret starts."""
    at = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while at >= 0 and not secret.startswith(data[at:]):
        at = data.find(secret[0], at + 1)
    return data[at:] if at >= 0 else b""
