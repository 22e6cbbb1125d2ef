"""A real pseudo-terminal, and what a user would see on it."""

import fcntl
import os
import select
import struct
import termios

import pyte

from harness import wait_until


class Terminal:
    def __init__(self, columns=80, lines=24):
        self._ours, self.device = os.openpty()
        self.screen = pyte.HistoryScreen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self.received = b""
        self.resize(columns, lines)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._ours)
        os.close(self.device)

    def start(self, project, *args, **env):
        env = {"TERM": "xterm", "NO_COLOR": "", "LC_ALL": "C.UTF-8"} | env
        return project.start(*args, env=env, stdin=self.device, stdout=self.device, stderr=self.device)

    def type(self, text):
        os.write(self._ours, text.encode())

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def text(self):
        """With what has scrolled away."""
        while select.select([self._ours], [], [], 0.05)[0]:
            data = os.read(self._ours, 1 << 16)
            self.received += data
            self._stream.feed(data)
        above = (
            "".join(line[x].data for x in range(self.screen.columns)) for line in self.screen.history.top
        )
        return "\n".join(line.rstrip() for line in (*above, *self.screen.display)).rstrip()

    def showing(self, wanted):
        return wait_until(lambda: wanted in (text := self.text()) and text, f"the terminal showed {wanted!r}")
