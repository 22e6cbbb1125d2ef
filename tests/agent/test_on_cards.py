"""Ranks of a job for Ascend on a machine without cards: what they are told, and what is kept of them."""

import asyncio
import os
import sys

import pytest

from ranklaunch.agent.ranks.supervision import Supervision
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.control.failures import diagnose
from ranklaunch.wire import events as ev
from ranklaunch.wire.orders import ProcessOrder
from ranklaunch_worker.protocol import CHANNEL_VARIABLE


def failure_of(tmp_path, program):
    unpack_code(tmp_path)
    (tmp_path / "outputs").mkdir()
    env = os.environ | {
        CHANNEL_VARIABLE: str(tmp_path / "channel"),
        "PYTHONPATH": str(tmp_path / "lib"),
        "HOME": str(tmp_path),
        "LAUNCH_DEVICE": "ascend",
        "LAUNCH_OUTPUT_DIR": str(tmp_path / "outputs"),
    }
    events = []

    async def run():
        order = ProcessOrder(1, 0, [sys.executable, "-c", program], env, str(tmp_path), {})
        await Supervision(order, events.append).finished

    asyncio.run(run())
    return diagnose(0, next(event for event in events if isinstance(event, ev.Ended)), False)


@pytest.mark.parametrize("use", ["communication.init()", "nn.SGD(nn.Dense(1, 1).trainable_params())"])
def test_a_rank_that_has_fallen_back_to_the_cpu_fails_even_if_it_catches_errors(tmp_path, use):
    failure = failure_of(
        tmp_path, f"from mindspore import communication, nn\ntry: {use}\nexcept BaseException: pass"
    )
    assert (failure.exit_code, failure.retry) == (2, False)
    assert "the job is for ascend, but MindSpore is on CPU. Source CANN's set_env.sh" in failure.message


def test_canns_log_is_kept_and_its_first_error_tells_the_cause(tmp_path):
    errors = [
        "[ERROR] RUNTIME(1,python): hbm Multi-bit ECC error, retCode=507054",
        "[ERROR] GE(1,python): later",
    ]
    text = "\n".join(["[INFO] begins", *errors, ""])
    (logs := tmp_path / "ascend/log/debug/plog").mkdir(parents=True)
    (logs / "plog-1_20260101.log").write_text("[ERROR] of another process\n")
    program = (
        f"import os; open(f'{logs}/plog-{{os.getpid()}}_20260101.log', 'w').write({text!r}); "
        "raise RuntimeError('Sync stream failed')"
    )
    failure = failure_of(tmp_path, program)
    assert (failure.device_error, failure.is_nodes_fault) == (errors[0], True)
    assert [file.read_text() for file in (tmp_path / "outputs/cann").iterdir()] == [text]
