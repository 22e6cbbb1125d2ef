"""The diagnostic log's lines for what the state machine hears and decides."""

from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure
from ranklaunch.text import rank_ranges


def of_event(event: ev.Event) -> str | None:
    """None for the routine ones. Every failure is here, also those that the cause does not name."""
    match event:
        case ev.Failed(attempt, failure) | ev.Exited(attempt, _, Failure() as failure):
            return f"heard in attempt {attempt}: {_of_failure(failure)}"
        case ev.Started() | ev.StopRequested() | ev.StopAgreed() | ev.CutShort() | ev.Settled():
            return f"heard: {event}"
    return None


def of_action(action: ev.Action) -> str:
    match action:
        case ev.Restart(cause, delay):
            return f"decided: restart in {delay:g} s, for {_of_failure(cause.failure)}"
        case ev.Finish(state, exit_code, cause):
            why = f", for {_of_failure(cause.failure)}" if cause else ""
            return f"decided: {state}, exit code {exit_code}{why}"
        case ev.ReleaseBarrier(ranks):
            return f"decided: rank {rank_ranges(ranks)} may leave"
    return f"decided: {action}"


def _of_failure(failure: Failure) -> str:
    rank = "" if failure.rank is None else f" of rank {failure.rank}"
    judged = f"blame: {failure.blame.name.lower()}; retry: {failure.retry}"
    return f"{failure.kind}{rank} ({judged}): {failure.message}"
