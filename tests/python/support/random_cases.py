"""Draws a call of any operation, with its layouts and its paths, from a seed."""

import random
from dataclasses import dataclass
from pprint import pformat

import torch

from support.attention import AFFINE, LONG_KV
from support.attention_long_keys import EDGES
from support.baselines import ACTIVATIONS
from support.calls import MATRICES, VECTORS, without
from support.layouts import LAYOUTS
from support.linear_calls import BACKWARD_OPTIONS
from support.operations import ATTENTION, FUNCTIONS, OPERATIONS, OPTIONS, SHORT_KEYS
from support.paths import PING_PONG, TILES, Path

# An attention call draws the length of its keys.
NAMES = (*FUNCTIONS, "linear_norm_backward", *SHORT_KEYS)
# An expanded tensor has other values, and can leave a norm nothing but rounding errors.
SAME_VALUES = [name for name in LAYOUTS if name != "expanded"]
# In a narrower row, a norm's gradient is mostly rounding errors.
NARROWEST = 7


@dataclass
class RandomCase:
    name: str
    settings: dict
    forward: Path
    backward: Path

    def __str__(self):
        return pformat(self, width=100)

    def make(self, device):
        call = OPERATIONS[self.name].make(device, **without(self.settings, "mask_shape"))
        if shape := self.settings.get("mask_shape"):
            call["mask"] = torch.rand(shape, device=device) < 0.7
        return call


def some_of(draw, names, chance=0.5):
    return [name for name in names if draw.random() < chance]


def layout_for(draw, tensor):
    """The name of one, or None to leave the tensor as it is."""
    if draw.random() < 0.7 or not tensor.is_floating_point():
        return None
    return draw.choice([name for name in SAME_VALUES if tensor.dim() <= 2 or "column" not in name])


def _rows(draw):
    return draw.choice([draw.randint(1, 64), draw.choice((0, *EDGES)), draw.randint(65, 700)])


def _width(draw, is_aligned):
    most = draw.choice([80, 320, 320, 1100])
    return 8 * draw.randint(1, most // 8) if is_aligned else draw.randint(NARROWEST, most)


def _linear_settings(draw, name, is_aligned):
    def width():
        return _width(draw, is_aligned or draw.random() < 0.4)

    is_backward = name == "linear_norm_backward"
    settings = {
        "m": _rows(draw),
        "k": width(),
        "n": width(),
        "norm": draw.choice(["rms", "layer"]),
        "options": some_of(draw, (*BACKWARD_OPTIONS, "transposed") if is_backward else OPTIONS),
        "fp32": some_of(draw, (*VECTORS, *MATRICES, "grad_sum", "normalized"), 0.15),
    }
    if not is_backward:
        settings["activation"] = draw.choice(list(ACTIVATIONS))
    if OPERATIONS[name].has_gate:
        settings["gated"] = draw.random() < 0.5
    if OPERATIONS[name].has_own_output_width:
        settings["p"] = width()
    if name == "norm_linear" and draw.random() < 0.4:
        settings["n"] = tuple(width() for _ in range(draw.randint(1, 3)))
    return settings


def _keys_and_masks(draw, batch):
    """Anything that the short-KV kernels do not take."""
    key_heads = draw.randint(1, 2)
    jagged = tuple(min(_rows(draw), 400) for _ in range(batch))
    sides = [-1, 0, *EDGES]
    return {
        "keys": draw.choice([jagged, draw.randint(1, 400)]),
        "key_heads": key_heads,
        "heads": key_heads * draw.randint(1, 3),
        "size": draw.choice([64, 64, 128, 128, 40, 200]),
        "activation": draw.choice(["softmax", draw.choice(list(ACTIVATIONS))]),
        "causal": draw.random() < 0.3,
        "window": (draw.choice(sides), draw.choice(sides)) if draw.random() < 0.3 else None,
        "dropout": draw.choice([0, 0, 0, 0.2]),
    }


def _lopsided(draw, batch):
    """One side is long enough to split, and the other may be short enough to decode."""
    long, short = draw.randint(1000, 3000), draw.randint(2, 140)
    queries, keys = draw.choice([(long, short), (short, long), (draw.choice([1, 1, 3, 16]), long)])
    return {"dense": (batch, queries), "keys": keys}


def _attention_settings(draw, name):
    batch = draw.randint(1, 3)
    settings = {
        "heads": draw.randint(1, 5),
        "keys": draw.randint(1, draw.choice([128, 128, 384])),
        "activation": draw.choice(list(ACTIVATIONS)),
        "padding": draw.choice([(0, 0), (draw.randint(0, 140), draw.randint(0, 140))]),
        "block": {},
    }
    is_long = draw.random() < 0.6
    settings |= _keys_and_masks(draw, batch) if is_long else {}
    if is_long and draw.random() < 0.25:
        settings |= _lopsided(draw, batch)
    elif draw.random() < 0.3:
        settings |= {"dense": (batch, draw.randint(1, 300)), "shares_q": draw.random() < 0.3}
    else:
        settings["lengths"] = tuple(min(_rows(draw), 400) for _ in range(batch))
    if (
        is_long
        and "dense" in settings
        and isinstance(settings["keys"], int)
        and draw.random() < 0.4
    ):
        sizes = (batch, settings["heads"], settings["dense"][1])
        settings["mask_shape"] = (*(draw.choice([1, size]) for size in sizes), settings["keys"])
    if name == "flash_norm_attention":
        post_norm = draw.choice(["rms", "rms", None])
        block = settings["block"] = {
            "pre_norm": draw.choice(["layer", "rms", None]),
            "post_norm": post_norm,
            # Without it, the post-norm would magnify the luck of a token that sees few keys.
            "inner_residual": post_norm is not None or draw.random() < 0.5,
            "outer_residual": draw.random() < 0.5,
        }
        settings["affine"] = [it for it in some_of(draw, AFFINE) if block[it.rpartition("_")[0]]]
        settings["affine_dtype"] = draw.choice([None, torch.float32])
    return settings


def _fused_path(draw, name, is_backward):
    """The planner leaves most calls of this size unfused, so the kernels have to be asked for."""
    sm_count = draw.choice([0, 0, 8, 9, 78])
    if name in ATTENTION:
        kind = draw.choice(["fused", "fused", "cluster", "global", "portable"])
        if kind == "portable":
            return Path(kind, sm_count=draw.choice([1, 1, 1000]))
        return Path(kind, draw.choice([(0, 0), (0, 0), LONG_KV]), sm_count=sm_count)
    if not OPERATIONS[name].has_norm:
        kind, tile = draw.choice([("decode", (0, 0)), ("unfused", draw.choice(TILES))])
        return Path(kind, tile, sm_count=sm_count)
    is_pre_norm = OPERATIONS[name].norm_is_first and not is_backward
    kind = draw.choice(["fused", "lazy"] if is_pre_norm else ["fused", "cluster", "global"])
    if is_pre_norm and draw.random() < 0.2:
        return Path("unfused", PING_PONG, sm_count=sm_count)
    return Path(kind, draw.choice([(0, 0), draw.choice(TILES)]), sm_count=sm_count)


def draw_case(seed):
    """Returns the case, and its generator for further choices."""
    draw, name = random.Random(seed), NAMES[seed % len(NAMES)]
    is_aligned = draw.random() < 0.7
    if name in ATTENTION:
        settings = _attention_settings(draw, name)
    else:
        settings = _linear_settings(draw, name, is_aligned)
    settings["dtype"] = draw.choices([torch.bfloat16, torch.float16, torch.float32], [10, 9, 1])[0]

    def path(is_backward):
        paths = [Path("fastest"), Path("unfused"), _fused_path(draw, name, is_backward)]
        return draw.choices(paths, [1, 1, 3 * is_aligned])[0]

    forward, backward = path(False), path(True)
    # Attention's backward pass inherits the request.
    return RandomCase(name, settings, forward, forward if name in ATTENTION else backward), draw
