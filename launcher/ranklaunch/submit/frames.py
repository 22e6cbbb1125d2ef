"""Questions to a Ray head and its answers. A question is a variable of a short job; the answer is its log."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import zlib
from typing import Any

QUESTION_VARIABLE = "LAUNCH_QUESTION"
QUESTION_PREFIX = "ranklaunch-ask-"
_MARK = "ranklaunch-answer:"


def encode(fields: dict[str, Any], payload: bytes = b"") -> str:
    body = zlib.compress(json.dumps(fields).encode() + b"\n" + payload, 1)
    return f"{hashlib.sha256(body).hexdigest()}:{base64.b64encode(body).decode()}"


def decode(text: str) -> tuple[dict[str, Any], bytes] | None:
    """None if it is cut short or altered."""
    digest, _, encoded = text.partition(":")
    with contextlib.suppress(ValueError, zlib.error):
        body = base64.b64decode(encoded)
        if hashlib.sha256(body).hexdigest() == digest:
            fields, _, payload = zlib.decompress(body).partition(b"\n")
            return json.loads(fields), payload
    return None


def framed(fields: dict[str, Any], payload: bytes = b"") -> str:
    return f"\n{_MARK}{encode(fields, payload)}\n"


def answer_in(log: str) -> tuple[dict[str, Any], bytes] | None:
    return decode(log.rpartition(_MARK)[2].partition("\n")[0]) if _MARK in log else None
