"""Multiplies by a weight matrix, in the quickest way that the device has."""

import torch
from torch.nn import functional

_GROUP = 32  # weights that share a scale
_LEVELS = 15  # of four bits
_SMALL_BATCH = 8  # rows; up to here a CPU waits for memory, and not for sums
_USUAL_PROMPT = 256  # tokens, for which the weights are laid out


class Linear:
    """With `four_bits`, a CPU writes its answers from weights of four bits, three times as fast.

    Prompts are always read with the weights as they are.
    """

    def __init__(self, weight: torch.Tensor, *, four_bits: bool) -> None:
        self._packed = _in_four_bits(weight) if four_bits else None
        if four_bits:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_PROMPT)
        self._weight = weight

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self._packed is None:
            return functional.linear(rows, self._weight)
        if len(rows) > _SMALL_BATCH:
            return torch.ops.mkldnn._linear_pointwise(rows, self._weight, None, "none", [], "")
        levels, scales_and_zeros = self._packed
        return torch._weight_int4pack_mm_for_cpu(rows, levels, _GROUP, scales_and_zeros)


def _in_four_bits(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each weight's nearest level, and each group's scale and the value of its level 8."""
    groups = weight.float().view(len(weight), -1, _GROUP)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale = ((high - low) / _LEVELS).clamp(min=1e-6)
    levels = ((groups - low) / scale).round().to(torch.int32).view(weight.shape)
    scales_and_zeros = torch.cat([scale, low + 8 * scale], -1).transpose(0, 1)
    packed = torch._convert_weight_to_int4pack_for_cpu(levels, 1)
    return packed, scales_and_zeros.to(weight.dtype).contiguous()
