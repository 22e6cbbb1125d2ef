"""Hearing which commands of a bash script fail, without changing what the script does.

`set -e` and `pipefail` would end scripts that work today, so traps only report. As under `set -e`, a failure
that the script tests itself (with `||`, `&&` or `if`) is not reported, unless a pipe hides it from that test.
"""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import NamedTuple

MARK = "\x1e"  # begins each report
# Anything else is one command or a chain of `&&`, whose exit code hides nothing.
_MAY_HIDE_A_FAILURE = re.compile(r"[;|\n]|(?<![&<>])&(?![&>])")
_ONLY_TESTS = re.compile(r"(\(\(|\[\[?|test|let)\W")

# Without pipefail, ERR misses the early parts of a pipe. DEBUG sees them before the next command, or EXIT's.
# It also runs before each part of the next pipe, and then sees the same codes again. 141 is SIGPIPE, as in
# `yes | head`. Each trap's last argument is `$_`, which so keeps its value.
_TRAPS = r"""
_launch_tell() {
  local near=${4//[$'\n\t']/ } command=${3//[$'\n\t']/ }
  printf '\036%s\t%s\t%s\t%s\n' "$1" "$2" "$command" "$near" >>"$_launch_reports" || :
}
_launch_failed() {
  if [ "$1" = 0 ] && [ "$2" != 0 ] && [ "$2" != 141 ]; then
    local IFS=' ' pipe=
    [ "$3" = 1 ] || pipe=${_launch_seen[*]:1:$3}
    _launch_tell "$2" $((SECONDS - _launch_before)) "$4" "$pipe"
  fi
}
_launch_next() {
  local IFS=' ' code
  local codes=${*:1:$#-2}
  if [[ ! -o pipefail ]] && { [ "$codes" != "$_launch_codes" ] || ((SECONDS - _launch_at > 1)); }; then
    for code in "${@:1:$#-3}"; do
      if [ "$code" != 0 ] && [ "$code" != 141 ]; then
        _launch_tell "$code" $((SECONDS - _launch_at)) "${_launch_seen[0]}" "${_launch_seen[*]:0:$#-2}"
        break
      fi
    done
  fi
  _launch_codes=$codes _launch_before=$_launch_at _launch_at=$SECONDS
  _launch_seen=("${@:$#-1:1}" "${_launch_seen[@]:0:8}")
}
_launch_codes= _launch_at=0 _launch_before=0 _launch_seen=("")
trap '{ _launch_failed "${#BASH_SOURCE[@]}" "$?" "${#PIPESTATUS[@]}" "$BASH_COMMAND" "$_"; } 2>/dev/null' ERR
trap '{ :; } 2>/dev/null' EXIT
trap '{ _launch_next "${PIPESTATUS[@]}" "$BASH_COMMAND" "$_"; } 2>/dev/null' DEBUG
"""


class FailedLine(NamedTuple):
    code: int
    seconds: int  # how long it ran, to within one
    command: str  # of a pipe, its last one
    pipe: str  # of a pipe, its commands as far as bash shows them; else empty

    @classmethod
    def parse(cls, report: str) -> FailedLine:
        code, seconds, command, pipe = report.removeprefix(MARK).removesuffix("\n").split("\t")
        return cls(int(code), int(seconds), command, pipe)

    @property
    def is_worth_telling(self) -> bool:
        return bool(self.pipe) or not _ONLY_TESTS.match(self.command)

    @property
    def subject(self) -> str:
        return f"a command in the pipe with `{self.command}`" if self.pipe else f"`{self.command}`"


def may_hide_a_failure(script: str) -> bool:
    return bool(_MAY_HIDE_A_FAILURE.search(script.strip()))


def traps(folder: Path, reports: str) -> str:
    """What to put before a script, so that it appends a line to `reports` for each command that fails."""
    file = folder / "traps.sh"
    file.write_text(f"_launch_reports={shlex.quote(reports)}{_TRAPS}", "utf-8", "surrogateescape")
    return f". {shlex.quote(str(file))}; "  # on the script's first line, which keeps its line numbers
