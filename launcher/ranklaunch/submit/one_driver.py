"""Before a run is resumed: its mirror shows whether it has a driver elsewhere, which no lock can."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store import mirror
from ranklaunch.store.objects import Location
from ranklaunch.store.run import LIVE_STATES, STALE_HEARTBEAT_SECONDS, RunFolder
from ranklaunch.submit.mirrored import driver_may_live

_SHORTEST_WATCH_SECONDS = 10  # some beats
_POLL_SECONDS = 1.0
_stood_still: set[tuple[str, float]] = (
    set()
)  # by mirror and heartbeat, so that one `resume` watches only once


def refuse_live_mirror(location: Location, tell: Callable[[str], None]) -> None:
    _refuse_moving_heartbeat(location, _records(location)[0], tell)


def refuse_second_driver(
    run: RunFolder, storage: str, env: Mapping[str, str], tell: Callable[[str], None]
) -> None:
    """For a folder that shares its mirror with a copy of itself. An outage does not keep it from resuming."""
    location = Location(mirror.mirror_url(storage, run.record()["id"]), env)
    try:
        theirs, start = _records(location)
    except LaunchError:
        return
    if start.get("place") == run.place:
        return  # the folder's lock decides
    theirs, ours = _refuse_moving_heartbeat(location, theirs, tell), run.stored_status()
    if any(theirs[key] > ours[key] for key in ("attempts", "furthest_step")):
        url = location.url if "://" in location.url else f"file://{location.url}"
        raise InputError(
            f"the run has gone further elsewhere, and this folder would overwrite its mirror. Resume {url}, "
            "or give this copy another place with --set storage=PLACE."
        )


def _refuse_moving_heartbeat(
    location: Location, status: dict[str, Any], tell: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the last status. A heartbeat that looks old is watched too, since clocks may differ."""
    heartbeat, began = status["heartbeat"], time.monotonic()
    if status["state"] not in LIVE_STATES or (location.path, heartbeat) in _stood_still:
        return status
    patience = STALE_HEARTBEAT_SECONDS if driver_may_live(status) else _SHORTEST_WATCH_SECONDS
    tell(
        f"the mirror shows a run that has not ended; waiting up to {patience} s to see if its driver is gone"
    )
    while time.monotonic() - began < (patience if driver_may_live(status) else _SHORTEST_WATCH_SECONDS):
        time.sleep(_POLL_SECONDS)
        status = _records(location)[0]
        if status["state"] not in LIVE_STATES:
            return status
        if status["heartbeat"] != heartbeat:
            raise InputError(
                f"{location.url.rpartition('/')[2]} is still running on {status['driver']['host']}. "
                "Stop it there first."
            )
    _stood_still.add((location.path, heartbeat))
    return status


def _records(location: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """The mirror's status and last start."""
    with tempfile.TemporaryDirectory(prefix="ranklaunch-") as folder:
        mirror.download(location, Path(folder), ())
        copy = RunFolder(Path(folder))
        return copy.stored_status(), copy.last_start()
