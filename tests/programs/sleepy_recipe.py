"""A user's recipe whose step is mostly the time that its data set sleeps: 30% longer on rank 1."""

import os
import time

import numpy as np
from mindspore import nn

from ranklaunch_worker.train.recipe import Recipe


class SleepyData:
    def __len__(self):
        return 64

    def sample(self, index, rng):
        time.sleep(0.15 * (1.3 if os.environ["RANK_ID"] == "1" else 1))
        return [np.full(2, index / 64, np.float32)]


class Sleepy(Recipe):
    def __init__(self, params):
        self.net = nn.Dense(2, 1)

    def training_data(self):
        return SleepyData()

    def loss(self, inputs):
        return (self.net(inputs) ** 2).mean()
