"""Boolean masks, on PyTorch's operators and in the long-KV kernels."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import freenorm
from support.attention import (
    AFFINE,
    CPU,
    LONG_KEYS,
    OPERATOR,
    ORDERED,
    PORTABLE,
    captured,
    make_call,
    on_paths,
    step,
)
from support.attention_long_keys import EDGES, check, either_kind, either_size
from support.paths import kernels_run

BATCH, HEADS = 2, 4


def mask_of(kind, queries, keys, device):
    i, j = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    lengths = torch.tensor([keys, keys // 3], device=device).view(BATCH, 1, 1, 1)
    blocks = torch.rand(BATCH, 1, queries // 64 + 1, keys // 64 + 1, device=device) < 0.3
    return {
        "causal": lambda: j <= i,
        "padded": lambda: j < lengths,
        "left_padded": lambda: (j >= keys - lengths) & (j <= i + keys - queries),
        "packed": lambda: (i // 150 == j // 150) & (j <= i),
        "sink_and_window": lambda: (j < 4) | ((j - i).abs() < 40),
        "blocks": lambda: blocks[:, :, (queries - 1 - i) // 64, (keys - 1 - j) // 64],
        "random": lambda: torch.rand(BATCH, HEADS, queries, keys, device=device) < 0.5,
        "by_head": lambda: j % HEADS != torch.arange(HEADS, device=device).view(-1, 1, 1),
        "rows": lambda: i % 3 > 0,
        "transposed": lambda: (torch.rand(keys, queries, device=device) < 0.5).T,
        "full": lambda: torch.ones((), dtype=torch.bool, device=device).expand(queries, keys),
    }[kind]()


KINDS = (
    *("causal", "padded", "left_padded", "packed", "sink_and_window", "blocks", "random"),
    *("by_head", "rows", "transposed", "full"),
)


def masked_call(path, kind, queries=520, keys=650, **options):
    if path.device == "cpu":
        queries, keys = queries // 8 + 1, keys // 8 + 1
    options = {"block": {}, "heads": HEADS, "key_heads": 2, "activation": "softmax"} | options
    mask = mask_of(kind, queries, keys, path.device)
    return make_call(path.device, dense=(BATCH, queries), keys=keys, mask=mask, **options)


@on_paths(OPERATOR, LONG_KEYS, ORDERED, PORTABLE)
@either_kind
@either_size
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask(path, kind, activation, size):
    check(path, masked_call(path, kind, activation=activation, size=size))


@on_paths(CPU, LONG_KEYS, ORDERED, PORTABLE)
@pytest.mark.parametrize("kind", ["padded", "blocks", "sink_and_window"])
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"window": (200, 70)}, {"shares_q": True}, {"dtype": torch.float16}],
    ids=str,
)
def test_a_mask_goes_with_the_other_options(path, kind, options):
    check(path, masked_call(path, kind, **options))


@on_paths(OPERATOR, LONG_KEYS, PORTABLE)
def test_a_mask_inside_the_whole_block(path):
    block = {"pre_norm": "layer", "post_norm": "rms", "inner_residual": True}
    check(path, masked_call(path, "blocks", block=block | {"outer_residual": True}, affine=AFFINE))


@on_paths(LONG_KEYS, ORDERED, PORTABLE)
@settings(max_examples=25)
@given(st.sampled_from(EDGES), st.sampled_from(EDGES), st.sampled_from(KINDS), st.booleans())
def test_lengths_around_the_blocks(path, queries, keys, kind, is_small):
    torch.manual_seed(0)
    call = masked_call(path, kind, queries, keys, size=64 if is_small else 128)
    check(path, call, as_a_whole=min(queries, keys) > 1)


@on_paths(ORDERED, PORTABLE)
def test_a_fixed_order_of_additions_survives_holes(path):
    call = masked_call(path, "blocks", 4500, 4500, size=64)
    path.assert_gradients_repeat(call, times=20)


@on_paths(CPU, LONG_KEYS, PORTABLE)
@pytest.mark.parametrize("kind", ["left_padded", "rows"])
def test_a_row_that_sees_no_key_is_as_in_sdpa(path, kind):
    call = masked_call(path, kind)
    heads = (call[name].transpose(1, 2).double() for name in "qkv")
    expected = F.scaled_dot_product_attention(*heads, call["mask"], enable_gqa=True).transpose(1, 2)
    (output,) = path.run(call)
    is_blind = (expected == 0).all(-1)
    assert is_blind.any()
    assert not output[is_blind].any()
    torch.testing.assert_close(output.double(), expected, rtol=0.02, atol=0.05)


@on_paths(LONG_KEYS, PORTABLE)
def test_an_empty_block_is_never_read(path):
    call = masked_call(path, "full", 256, 640)
    call["mask"] = (torch.arange(640, device="cuda") // 128 % 2 == 0).expand(256, -1).contiguous()
    upstream = torch.randn_like(call["q"])
    with path.forced():
        expected = step(call, upstream)
        for name in "kv":
            call[name][:, ~call["mask"][0]] = torch.nan
        torch.testing.assert_close(step(call, upstream), expected)


@on_paths(OPERATOR, LONG_KEYS, PORTABLE)
def test_a_reduced_mask_gives_the_same_bits(path):
    call = masked_call(path, "blocks")
    with path.forced():
        reduced = call | {"mask": freenorm.reduce_mask(call["mask"])}
        assert torch.equal(freenorm.gdpa(**reduced), freenorm.gdpa(**call))
    if path.device == "cuda":
        assert not [
            name for name in kernels_run(lambda: freenorm.gdpa(**reduced)) if "mask" in name
        ]


@on_paths(LONG_KEYS, PORTABLE)
def test_a_replay_follows_a_new_mask(path):
    call = masked_call(path, "blocks")
    graph, output = captured(lambda: freenorm.gdpa(**call))
    call["mask"].copy_(mask_of("packed", *call["mask"].shape[-2:], "cuda"))
    graph.replay()
    assert torch.equal(output, freenorm.gdpa(**call))


def test_a_mask_of_keys_is_not_expanded(hopper):
    mask = torch.ones(2, 1, 1, 2**14, dtype=torch.bool, device=hopper).expand(-1, 8, 2**14, -1)
    assert freenorm.reduce_mask(mask).blocks.nbytes < 2**21


@on_paths(OPERATOR, LONG_KEYS, PORTABLE)
def test_it_traces_with_dynamic_shapes_and_under_vmap(path):
    def attend(q, k, v, mask):
        return freenorm.gdpa(q, k, v, activation="softmax", mask=freenorm.reduce_mask(mask))

    call = masked_call(path, "random")
    tensors = [call[name].requires_grad_() for name in "qkv"]
    torch.compiler.reset()
    with path.forced():
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
        outputs = [function(*tensors, call["mask"]) for function in (compiled, attend)]
        found, expected = ([y, *torch.autograd.grad(y.square().sum(), tensors)] for y in outputs)
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
        masks = torch.stack([call["mask"], ~call["mask"]])
        with torch.no_grad():
            batch = torch.vmap(lambda mask: attend(*tensors, mask))(masks)
            assert torch.equal(batch, torch.stack([attend(*tensors, mask) for mask in masks]))


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(5, 7), TypeError, "mask has dtype torch.float32"),
        ([True], TypeError, "mask is a list"),
        (torch.ones(7, 5).bool(), ValueError, r"\[7, 5\]; expected .* \[2, 2, 5, 7\]"),
        (torch.ones(1, 1, 1, 1, 7).bool(), ValueError, "mask has shape"),
        (torch.ones(7, device="meta").bool(), ValueError, "mask is on meta"),
    ],
)
def test_a_wrong_mask_is_named(mask, error, message):
    with pytest.raises(error, match=message):
        freenorm.gdpa(**make_call("cpu", dense=(2, 5), keys=7, block={}, mask=mask))


def test_packed_tokens_take_no_mask():
    with pytest.raises(ValueError, match="mask is given; expected None, as q or k is packed"):
        freenorm.gdpa(**make_call("cpu", block={}, mask=torch.ones(128).bool()))
