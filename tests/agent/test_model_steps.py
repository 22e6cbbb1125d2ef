"""The steps that the hook tells of `Model.train`."""

import zlib

import pytest
from one_rank import of_kind, run_python

from ranklaunch.agent.output.metric_lines import MetricLines
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.wire import events as ev

PROGRAM = """
import numpy as np, mindspore as ms, sys
from mindspore import nn
class Says(ms.train.Callback):
    count = 0
    def on_train_step_end(self, _):
        self.count += 1
        print("own_loss:", float(self.count), file=sys.stderr)
rows = np.ones((13, 2), np.float32)
data = ms.dataset.NumpySlicesDataset((rows, rows), shuffle=False).batch(1)
net, says = nn.Dense(2, 2), Says()
model = ms.train.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.01), metrics={"mae"})
model.train(4, data, [ms.train.LossMonitor(20), says])
model.fit(2, data, data, callbacks=says)
model.train(1, data)
assert "write" not in vars(sys.stdout)
"""


def test_lines_land_on_the_step_at_which_they_were_printed(tmp_path):
    events, output = run_python(tmp_path, PROGRAM)
    assert of_kind(events, ev.Ended)[0].code == 0, output
    points = [point for event in of_kind(events, ev.Metrics) for point in event.points]
    assert [step for _, step, values in points if "loss" in values] == [20, 40]
    own = [(step, values["own_loss"]) for _, step, values in points if "own_loss" in values]
    assert own == [(step, step) for step in range(1, 79)]
    assert points[-1][1] == of_kind(events, ev.Planned)[-1].total_steps == 91


@pytest.mark.parametrize("text", ["epoch: 4 step: 5, loss is 1", "epoch: 4 loss: 1", "step: 35 loss: 1"])
def test_a_script_that_resumes_by_itself_counts_on_from_its_text(text):
    lines = MetricLines([], True, StepCounter(1, 10), is_restart=True)
    lines.hook.hear({"step": 0, "total": 20, "epoch_length": 10})
    lines.hook.hear({"step": 5, "time": 1.0})
    assert list(lines.settle()) == []
    lines.hook.hear({"step": 5, "line": zlib.crc32(text.encode())})
    lines.hook.hear({"step": 6, "time": 2.0})
    assert [*lines.read(text), *lines.settle()] == [(35, {"loss": 1}), (36, {})]
    assert lines.total == 50
