"""Ways to lay a tensor out in memory."""

import torch

from support.calls import misaligned


def inside(tensor, padding):
    wider = tensor.new_full([*tensor.shape[:-1], tensor.shape[-1] + padding], torch.nan)
    return wider[..., : tensor.shape[-1]].copy_(tensor)


LAYOUTS = {
    "misaligned": misaligned,
    "padded": lambda tensor: inside(tensor, 24),
    "oddly_padded": lambda tensor: inside(tensor, 3),
    "every_other": lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
    "column_major": lambda tensor: tensor.t().contiguous().t(),
    "padded_column_major": lambda tensor: inside(tensor.t(), 8).t(),
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
}
