"""SDPA and attention that is written out become `gdpa` or `flash_norm_attention`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import freenorm
from freenorm._attention.mask import blocks_of
from freenorm._compile.sdpa import why_slower
from support.backend import WIDTH, Block, autocast, calls, check, functions, options_of, rows

pytest_plugins = ["support.compile_fixtures"]

sdpa = F.scaled_dot_product_attention
SEEN = torch.tensor([[1, 0, 0, 1, 0], [0] * 5, [1] * 5, [0, 1, 1, 0, 0], [1, 1, 0, 0, 1]]).bool()
CAUSAL = torch.ones(5, 5).tril()


def heads(x, size=8):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def attending(attend):
    return Block(lambda m, x: attend(*(heads(layer(x)) for layer in (m.a, m.b, m.c))))


def repeated(x):
    return x[:, :1, None].expand(-1, 1, 2, -1, -1).reshape(x.shape)


def softmax_written_out(q, k, v):
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    scores = scores.masked_fill(CAUSAL[None, None] == 0, float("-inf"))
    return F.dropout(F.softmax(scores, dim=-1), 0.25) @ v


def hstu(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    weights = F.silu(torch.einsum("bnhd,bmhd->bhnm", q, k)) / q.shape[1]
    weights = weights * (1.0 - SEEN.to(q.dtype)).unsqueeze(0).unsqueeze(0)
    return torch.einsum("bhnm,bmhd->bnhd", weights, v).flatten(2)


# The attention, and options that its call must have.
FUSED = {
    "plain": (sdpa, set()),
    "causal": (lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.5), {"causal", "scale"}),
    "blind_row": (lambda *qkv: sdpa(*qkv, SEEN), {"mask"}),
    "additive": (lambda *qkv: sdpa(*qkv, torch.where(SEEN, 0.0, -torch.inf)), {"mask"}),
    "grouped": (lambda q, k, v: sdpa(q, k[:, :1], v[:, :1], enable_gqa=True), set()),
    "repeated": (lambda q, k, v: sdpa(q, repeated(k), repeated(v)), set()),
    "viewed": (lambda *qkv: sdpa(*(each.contiguous() for each in qkv)).view(3, -1), set()),
    "softmax": (softmax_written_out, {"mask", "dropout"}),
    "hstu": (hstu, {"mask"}),
    "linear": (lambda q, k, v: q @ k.mT @ v, set()),
}
# The attention, and a part of the reason that it is left.
LEFT = {
    "bias": (lambda *qkv: sdpa(*qkv, CAUSAL), "added to the scores"),
    "finite": (lambda *qkv: sdpa(*qkv, torch.where(SEEN, 0.0, -1e9)), "added to the scores"),
    "top_left": (lambda q, k, v: sdpa(q[:, :, :3], k, v, is_causal=True), "from the first key"),
    "narrow_values": (lambda q, k, v: sdpa(q, k, v[..., :4]), "v has shape"),
    "odd_heads": (lambda *qkv: sdpa(*(each[..., :6] for each in qkv)), "multiple of 8"),
    "shared_keys": (lambda q, k, v: sdpa(q, k[:1], v[:1]), "sequences"),
    "three_dimensions": (lambda *qkv: sdpa(*(each[0] for each in qkv)), "four dimensions"),
    "capped": (lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, "a step that gdpa lacks"),
    "masked_after": (lambda q, k, v: ((q @ k.mT).softmax(-1) * SEEN) @ v, "a step that gdpa lacks"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("attend", "options"), FUSED.values(), ids=FUSED)
def test_it_becomes_gdpa(attend, options, dynamic, graphs):
    assert functions(check(attending(attend), rows(), dynamic=dynamic)) == ["gdpa"]
    assert options_of(graphs[-1], freenorm.gdpa)[0] >= options


@pytest.mark.parametrize(("attend", "reason"), LEFT.values(), ids=LEFT)
def test_the_report_says_why_it_is_left(attend, reason, graphs):
    (decision,) = check(attending(attend), rows()).decisions
    assert (decision.kind, decision.function) == ("attention", None)
    assert reason in decision.reason


def test_repeated_heads_are_not_copied(graphs):
    def attend(q, k, v):
        return sdpa(q, k[:, :1].repeat_interleave(2, 1), repeated(v))

    check(attending(attend), rows())
    (call,) = calls(graphs[0], freenorm.gdpa)
    assert call.kwargs["k"].meta["example_value"].shape[2] == 1


def test_sdpas_dropout_becomes_ours(graphs):
    model, x = attending(lambda *qkv: sdpa(*qkv, dropout_p=0.25)), rows()
    kept = (torch.arange(5) % 3 > 0)[:, None] / 0.75
    expected = sdpa(heads(model.a(x)), heads(model.b(x)), heads(model.c(x)) * kept)
    torch.testing.assert_close(torch.compile(model, backend="freenorm")(x), expected)


@pytest.mark.parametrize("is_changed", [False, True])
def test_layers_share_one_reduction_of_a_mask_that_stays(is_changed, traced_graphs):
    def attend(q, k, v):
        mask = SEEN.clone()
        first = sdpa(q, k, v, mask)
        if is_changed:
            mask[0] = True
        return sdpa(first, k, v, mask)

    check(attending(attend), rows(), context=torch.no_grad)
    assert len(calls(traced_graphs[0], blocks_of)) == 1 + is_changed


@pytest.mark.parametrize(("hidden", "function"), [(-torch.inf, "gdpa"), (-3.0, None)])
def test_a_float_mask_is_followed_into_a_checkpoint(hidden, function, traced_graphs):
    def attend(*qkv):
        mask = torch.where(SEEN, 0.0, hidden)
        return checkpoint(lambda *given: sdpa(*given), *qkv, mask, use_reentrant=False)

    assert functions(check(attending(attend), rows())) == [function]


def with_a_mask(q, k, v):
    return sdpa(q, k, v, torch.ones(q.shape[2], k.shape[2]).tril().bool())


# The attention, the batch and the length, whether it trains, and why SDPA is faster if it is.
RACES = {
    "few_queries": (sdpa, (256, 63), True, "so few queries"),
    "decoding_narrow_heads": (sdpa, (2, 16), False, "decodes faster at this head size"),
    "long_keys": (sdpa, (1, 2048), False, None),
    "large": (sdpa, (128, 192), True, None),
    "short": (sdpa, (128, 191), True, "such short sequences"),
    "small": (sdpa, (127, 192), True, "too few queries to fill the GPU"),
    "masked": (with_a_mask, (24, 129), False, None),
    "masked_and_short": (with_a_mask, (48, 128), False, "such short sequences"),
    "masked_and_small": (with_a_mask, (23, 129), False, "too few queries to fill the GPU"),
    "inference": (sdpa, (128, 192), False, "no mask and no dropout"),
    "one_head_of_keys": (FUSED["grouped"][0], (128, 192), True, "so few heads"),
    "written_out": (FUSED["linear"][0], (1, 64), False, None),
}


@pytest.mark.parametrize(("attend", "shape", "trains", "reason"), RACES.values(), ids=RACES)
def test_sdpa_stays_where_it_is_faster(attend, shape, trains, reason, graphs, monkeypatch):
    monkeypatch.setattr("freenorm._compile.sdpa.why_slower", why_slower)
    with torch.set_grad_enabled(trains):
        (decision,) = check(attending(attend), rows(*shape)).decisions
    assert decision.function == (None if reason else "gdpa")
    assert reason is None or reason in decision.reason


def test_an_option_leaves_attention_to_pytorch(graphs):
    (decision,) = check(attending(sdpa), rows(), options={"freenorm.attention": False}).left
    assert "freenorm.attention" in decision.reason
    with pytest.raises(Exception, match=r"freenorm\.attention is 'no'; expected True or False"):
        check(attending(sdpa), rows(), options={"freenorm.attention": "no"})


def test_compiled_softmax_saves_its_output_only_once(traced_graphs):
    q, saved = torch.randn(2, 2, 5, 8, requires_grad=True), []
    compiled = torch.compile(
        lambda q: sdpa(q, q, q).transpose(1, 2).contiguous(), backend="freenorm"
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        output = compiled(q)
    large = {each.data_ptr() for each in saved if each.numel() == q.numel()}
    assert large == {q.data_ptr(), output.data_ptr()}


def article(m, x, *, pre=True, post=True, inner=True, outer=True, eps=1e-5):
    n = m.norm(x) if pre else x
    q, k, v = (heads(each, 64) for each in (n, m.a(x[:, :3]), m.b(x[:, :3])))
    y = (F.gelu(q @ k.mT * 0.125, approximate="tanh") @ v).transpose(1, 2).flatten(2)
    y = y + n if inner else y
    y = F.rms_norm(y, y.shape[-1:], m.gain, eps) if post else y
    return x + y if outer else y


@pytest.mark.parametrize("absent", ["nothing", "pre", "post", "inner", "outer"])
def test_the_articles_block_is_one_call(absent, traced_graphs):
    parts = {"pre": "pre_norm", "post": "post_norm", "inner": "inner_residual"}
    parts |= {"outer": "outer_residual"}
    changes = {absent: False} if absent in parts else {}
    report = check(Block(lambda m, x: article(m, x, **changes), 128), torch.randn(2, 5, 128))
    assert set(functions(report)) == {"flash_norm_attention"}
    (options,) = options_of(traced_graphs[0], freenorm.flash_norm_attention)
    assert options & set(parts.values()) == set(parts.values()) - {parts.get(absent)}


def test_a_post_norm_with_its_own_eps_stays_outside(graphs):
    report = check(Block(lambda m, x: article(m, x, eps=0.5), 128), torch.randn(2, 5, 128))
    assert functions(report) == ["flash_norm_attention"] * 2 + [None]


def test_under_autocast_an_fp32_stream_keeps_its_norms(graphs):
    report = check(
        Block(article, 8 * WIDTH), torch.randn(2, 5, 128), context=autocast, tolerance=0.03
    )
    assert functions(report) == [None, "gdpa", None]
