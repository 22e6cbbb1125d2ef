"""The two nets' losses. `real` and `fake` are the discriminator's logits."""

from __future__ import annotations

import mindspore as ms
from mindspore import ops

_cross_entropy = ops.SigmoidCrossEntropyWithLogits()


def discriminator_losses(real: ms.Tensor, fake: ms.Tensor) -> dict[str, ms.Tensor]:
    on_real = _cross_entropy(real, ops.ones_like(real)).mean()
    on_fake = _cross_entropy(fake, ops.zeros_like(fake)).mean()
    return {"loss/discriminator": 0.5 * (on_real + on_fake)}


def generator_losses(
    fake: ms.Tensor, output: ms.Tensor, target: ms.Tensor, l1_weight: float
) -> dict[str, ms.Tensor]:
    gan = _cross_entropy(fake, ops.ones_like(fake)).mean()
    l1 = (output - target).abs().mean()
    return {"loss": gan + l1_weight * l1, "loss/gan": gan, "loss/l1": l1}
