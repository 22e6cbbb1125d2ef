from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms
from mindspore import ops

_TINY = 1e-4  # for a batch without faces, or without landmarks
_softplus = ops.Softplus()


def detection_loss(outputs: Sequence[ms.Tensor], targets: Sequence[ms.Tensor]) -> dict[str, ms.Tensor]:
    """Of the net's four maps against batched `Targets`. The parts are reported before their factors."""
    logits, size, offset, landmarks = outputs
    heat, true_size, true_offset, weight, true_landmarks, mask = targets
    centres = (weight > 0).astype(ms.float32).sum() + _TINY
    heat_loss = _focal(logits, heat)
    size_loss = (ops.smooth_l1_loss(size, true_size) * weight).sum() / centres
    offset_loss = (ops.smooth_l1_loss(offset, true_offset) * weight).sum() / centres
    landmark_loss = ((landmarks - true_landmarks).abs() * mask).sum() / (mask.sum() + _TINY)
    return {
        "loss": heat_loss + 0.1 * size_loss + offset_loss + 0.1 * landmark_loss,
        "loss/heat": heat_loss,
        "loss/size": size_loss,
        "loss/offset": offset_loss,
        "loss/landmarks": landmark_loss,
    }


def _focal(logits: ms.Tensor, heat: ms.Tensor) -> ms.Tensor:
    # -ln p and -ln(1 - p) come from the logits: p rounds to 0 or 1, and clamping it would cut the gradient.
    p, is_centre = ops.sigmoid(logits), (heat == 1).astype(ms.float32)
    missed = is_centre * (1 - p).square() * _softplus(-logits)
    invented = (1 - heat).square().square() * p.square() * _softplus(logits)
    return (missed + invented).sum() / is_centre.sum().clamp(min=1)
