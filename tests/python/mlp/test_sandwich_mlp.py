"""What is particular to `sandwich_mlp`, and the modules of it and of `mlp_norm`."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Gemma2Config
from transformers.models.gemma2.modeling_gemma2 import Gemma2DecoderLayer

import freenorm
from freenorm import Plan, nn
from freenorm._ops import operators
from support.calls import VECTORS, explain, map_tensors, run
from support.gradients import OperatorCalls, check_gradients
from support.modules import by_children, randomized
from support.operations import OPERATIONS
from support.paths import kernels_run

pytestmark = pytest.mark.usefixtures("through_the_operators")


def make(device, m=300, k=64, n=72, **settings):
    settings = {"norm": "rms", "activation": "gelu_tanh", "options": VECTORS} | settings
    return OPERATIONS["sandwich_mlp"].make(device, m, k, n, gated=True, **settings)


def test_it_computes_the_second_half_of_a_gemma_layer():
    config = Gemma2Config(hidden_size=16, intermediate_size=24, num_hidden_layers=1)
    layer, x = randomized(Gemma2DecoderLayer(config, 0)), torch.randn(2, 5, 16)
    first, mlp, second = (
        layer.pre_feedforward_layernorm,
        layer.mlp,
        layer.post_feedforward_layernorm,
    )
    found = freenorm.sandwich_mlp(
        x,
        mlp.up_proj.weight,
        mlp.down_proj.weight,
        gate_weight=mlp.gate_proj.weight,
        activation="gelu_tanh",
        norm="rms",
        norm_weight=first.weight,
        post_norm_weight=second.weight,
        eps=config.rms_norm_eps,
        zero_centered=True,
    )
    assert_close(found, x + second(mlp(first(x))))


def test_each_path_of_the_second_norm_matches_fp64(path, norm):
    call = make(path.device, 600, 392, 136, norm=norm)
    path.check(call)
    with path.forced():
        check_gradients(run, call)


def test_it_is_one_node_whose_gemm_adds_the_streams_gradient(device):
    call = map_tensors(torch.Tensor.requires_grad_, make(device))
    (output,) = run(call)
    assert {type(node).__name__ for node, _ in output.grad_fn.next_functions} == {"AccumulateGrad"}
    with OperatorCalls() as calls:
        torch.autograd.grad(output, call["x"], output.detach())
    assert calls.named["linear_norm_backward"]["grad_sum"].data_ptr() == output.data_ptr()


def test_under_autocast_an_fp32_stream_is_not_rounded(device):
    call = make(device, dtype=torch.float32, options=())
    call["post_norm_weight"].zero_()
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(run(call)[0], call["x"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("down_weight", r"expected \[64, 72\], as x is added"),
        ("post_norm_weight", r"^post_norm_weight has shape \[1\]; expected \[64\]"),
        ("post_norm_bias", r"^post_norm_bias has shape \[1\]; expected \[64\]"),
    ],
)
def test_a_wrong_width_names_its_argument(name, message):
    call = make("cpu", options=["norm_bias"])
    with pytest.raises(ValueError, match=message):
        run(call | {name: call[name][:1]})


@pytest.mark.parametrize(
    ("first", "second", "reason"), [(True, True, "2"), (False, True, "1"), (True, False, "2")]
)
def test_explain_says_fused_only_if_both_norms_are(first, second, reason, monkeypatch):
    monkeypatch.setattr(operators.norm_linear, "plan", lambda *_: Plan(first, "up", "1"))
    monkeypatch.setattr(operators.linear_norm, "plan", lambda *_: Plan(second, "down", "2"))
    assert explain(make("cpu")) == Plan(first and second, "up; then down", reason)


@pytest.mark.hopper
def test_many_rows_take_two_gemms_after_a_fold_or_the_first_norm():
    call = make("cuda", 65536, 256, 1024)
    first, *gemms = kernels_run(lambda: run(call))
    assert ("fold_kernel" if explain(call).fused else "streaming_norm_kernel") in first
    assert ["gemm_kernel" in each for each in gemms] == [True, True]


def children():
    layers = {"up": (16, 24), "gate": (16, 24), "down": (24, 16)}
    linears = {name: torch.nn.Linear(*sizes) for name, sizes in layers.items()}
    return linears | {"norm": randomized(torch.nn.LayerNorm(16)), "activation": "silu"}


def test_the_modules_hold_the_children_that_they_are_given():
    parts, x = children(), torch.randn(3, 16)
    post_norm = randomized(torch.nn.LayerNorm(16))
    mlp_norm = nn.MLPNorm.from_modules(**parts)
    for module in (mlp_norm, nn.SandwichMLP.from_modules(**parts, post_norm=post_norm)):
        assert module.gate is parts["gate"]
        assert_close(module(x), by_children(module, x))
    output, total = mlp_norm(x, x, return_sum=True)
    assert_close(total, mlp_norm(x, return_sum=True)[1] + x)
    assert_close(output, parts["norm"](total))


@pytest.mark.parametrize(
    ("post_norm", "message"),
    [
        (torch.nn.RMSNorm(16, 1e-5), "post_norm has norm 'rms'; expected 'layer', like norm"),
        (torch.nn.LayerNorm(16, 0.5), "post_norm has eps 0.5; expected 1e-05, like norm"),
        (nn.LayerNorm(16, zero_centered=True), "post_norm has zero_centered True"),
        (torch.nn.LayerNorm(8), "post_norm's width is 8; expected 16"),
    ],
)
def test_the_norms_of_a_sandwich_must_agree(post_norm, message):
    with pytest.raises(ValueError, match=message):
        nn.SandwichMLP.from_modules(**children(), post_norm=post_norm)


def test_the_norm_of_an_mlp_norm_must_fit_its_output():
    with pytest.raises(ValueError, match=r"down\.out_features is 16; expected 8 to match norm"):
        nn.MLPNorm.from_modules(**children() | {"norm": torch.nn.LayerNorm(8)})
