"""`RMSNorm` and `LayerNorm` work in the places where PyTorch's modules are used."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from freenorm import nn
from support.modules import by_children, randomized

WIDTH = 16
NORMS = {
    "layer": nn.LayerNorm,
    "layer_zero_centered": partial(nn.LayerNorm, zero_centered=True),
    "rms": nn.RMSNorm,
    "rms_zero_centered": partial(nn.RMSNorm, zero_centered=True),
}

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:`torch.jit"),
]
every_norm = pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)
either_kind = pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


def encoder_layer(make, **options):
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True, **options)
    layer.norm1, layer.norm2 = randomized(make(WIDTH)), randomized(make(WIDTH))
    return layer


def inferred(model, *arguments, **options):
    with torch.no_grad():
        return model.eval()(*arguments, **options)


def assert_infers_as_it_trains(layer, device="cpu"):
    x = torch.randn(3, 5, WIDTH, device=device)
    assert_close(inferred(layer, x), layer.train()(x), rtol=1e-4, atol=1e-4)


@every_norm
@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_infers_as_it_trains(device, make, norm_first):
    assert_infers_as_it_trains(encoder_layer(make, norm_first=norm_first).to(device), device)


@every_norm
def test_an_encoder_with_a_padding_mask_infers_as_it_trains(device, make):
    encoder = torch.nn.TransformerEncoder(encoder_layer(make), 2, make(WIDTH)).to(device)
    x = torch.randn(3, 5, WIDTH, device=device)
    is_padding = (torch.arange(5) >= torch.tensor([[5], [2], [3]])).to(device)
    expected = encoder(x, src_key_padding_mask=is_padding)
    found = inferred(encoder, x, src_key_padding_mask=is_padding)
    assert_close(found[~is_padding], expected[~is_padding], rtol=1e-4, atol=1e-4)
    assert not found[is_padding].any()  # Only the nested path gives zeros here.


def test_a_plain_layer_norm_keeps_the_fast_path(monkeypatch):
    layer = encoder_layer(nn.LayerNorm)
    monkeypatch.setattr(nn.LayerNorm, "forward", None)
    assert inferred(layer, torch.randn(3, 5, WIDTH)).isfinite().all()


def test_a_norm_that_becomes_zero_centered_leaves_the_fast_path():
    layer = encoder_layer(nn.LayerNorm)
    layer.norm2.zero_centered = True
    assert_infers_as_it_trains(layer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_stays_off_the_fast_path(clone):
    assert_infers_as_it_trains(clone(encoder_layer(NORMS["layer_zero_centered"])))


def test_a_compiled_encoder_layer_infers_as_it_trains():
    torch.compiler.reset()
    layer = encoder_layer(NORMS["layer_zero_centered"])
    x = torch.randn(3, 5, WIDTH)
    assert_close(inferred(torch.compile(layer, backend="eager"), x), layer.train()(x))


def test_a_fused_module_still_refuses_a_hook_of_the_user():
    module = nn.NormLinear(WIDTH, 8, norm="rms")
    module.norm.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"^norm has hooks"):
        module(torch.randn(3, WIDTH))


@either_kind
@pytest.mark.parametrize("elementwise_affine", [True, False])
@pytest.mark.parametrize("leading", [(), (2, 5), (0,)], ids=str)
def test_a_norm_over_several_dimensions(through_the_operators, kind, elementwise_affine, leading):
    original = randomized(kind.__base__((3, 8), elementwise_affine=elementwise_affine))
    x = torch.randn(*leading, 8, 3).mT.requires_grad_()
    residual, leaves = torch.randn_like(x), [x, *original.parameters()]

    def with_gradients(output, total):
        return output, total, torch.autograd.grad(output.sin().sum(), leaves)

    found = with_gradients(*kind.from_modules(original)(x, residual, return_sum=True))
    assert_close(found, with_gradients(original(x + residual), x + residual))


@either_kind
def test_several_dimensions_must_each_match(kind):
    right, wrong = torch.randn(2, 3, 8), torch.randn(2, 8, 3)
    with pytest.raises(ValueError, match=r"^x has shape \[2, 8, 3\]"):
        kind((3, 8))(wrong)
    with pytest.raises(ValueError, match=r"^residual has shape \[2, 8, 3\]"):
        kind((3, 8))(right, wrong)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float64),
        (torch.float64, torch.float16),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_takes_a_weight_of_any_dtype(device, x_dtype, weight_dtype):
    module = randomized(nn.RMSNorm(WIDTH, device=device, dtype=weight_dtype))
    x = torch.randn(3, WIDTH, device=device, dtype=x_dtype)
    output = module(x)
    assert_close(output, by_children(module, x))
    assert torch.autograd.grad(output.sum(), module.weight)[0].dtype == weight_dtype


@every_norm
def test_a_meta_tensor_gives_a_shape(make):
    output = make((3, 8), device="meta")(torch.empty(5, 3, 8, device="meta"))
    assert (output.shape, output.is_meta) == ((5, 3, 8), True)


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("B")}]).module()


TRACERS = [
    pytest.param(lambda model, x: torch.fx.symbolic_trace(model), id="fx"),
    pytest.param(exported, id="export"),
    pytest.param(lambda model, x: torch.jit.trace(model, x), id="jit", marks=needs_jit),
]


@pytest.mark.parametrize("trace", TRACERS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_model_serves_another_batch(through_the_operators, trace):
    norms = [make(shape) for make in NORMS.values() for shape in (8, (3, 8))]
    model = randomized(torch.nn.Sequential(*norms, nn.LayerNorm(8, elementwise_affine=False)))
    x = torch.randn(5, 3, 8)
    assert_close(trace(model, torch.randn(2, 3, 8))(x), model(x))


@needs_jit
@either_kind
def test_a_scripted_norm_shares_its_parameters(kind):
    module, x = kind(WIDTH), torch.randn(3, WIDTH)
    scripted = torch.jit.script(torch.nn.Sequential(module))
    assert_close(scripted(x), module(x))
    randomized(module)
    assert_close(scripted(x), module(x))


@needs_jit
@either_kind
def test_torchscript_refuses_what_pytorchs_module_does_not_compute(kind):
    class Doubled(kind):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(ValueError, match=r"^zero_centered is True"):
        torch.jit.script(kind(WIDTH, zero_centered=True))
    with pytest.raises(RuntimeError):
        torch.jit.script(Doubled(WIDTH))
