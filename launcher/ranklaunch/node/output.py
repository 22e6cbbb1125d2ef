"""One output stream of a process: secrets masked, and whole lines for those who read along."""

from __future__ import annotations

from collections.abc import Mapping

_LONGEST_LINE = 1 << 16


class OutputStream:
    def __init__(self, markers: Mapping[str, str]) -> None:
        self._markers = {secret.encode(): marker.encode() for secret, marker in markers.items()}
        self._held = b""
        self._open_line = b""

    def mask(self, data: bytes, last: bool) -> bytes:
        """The bytes that may leave. An end that could be the start of a secret waits for more."""
        data, self._held = self._held + data, b""
        for secret, marker in self._markers.items():
            data = data.replace(secret, marker)
        if not last:
            starts = (secret[:size] for secret in self._markers for size in range(1, len(secret)))
            self._held = max((start for start in starts if data.endswith(start)), key=len, default=b"")
        return data[: len(data) - len(self._held)]

    def whole_lines(self, data: bytes, last: bool) -> str:
        data = self._open_line + data
        end = len(data) if last else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._open_line = data[end:][-_LONGEST_LINE:]
        return data[:end].decode(errors="replace")
