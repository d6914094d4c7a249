"""The backend on the classes of `timm`, `diffusers` and `torch.nn`, unchanged."""

import pytest
import torch
from torch import nn

from support.backend import autocast, check, counts, perturb_vectors

pytest_plugins = ["support.compile_fixtures"]

either_precision = pytest.mark.parametrize("context", [torch.enable_grad, autocast])


@either_precision
def test_timms_vit_with_layer_scale_drop_path_and_qk_norm(context, graphs):
    vit = pytest.importorskip("timm.models.vision_transformer")
    sizes = {"img_size": 32, "embed_dim": 16, "num_heads": 2, "depth": 2, "num_classes": 8}
    model = vit.VisionTransformer(**sizes, init_values=0.1, drop_path_rate=0.3, qk_norm=True)
    report = check(
        perturb_vectors(model), torch.randn(6, 3, 32, 32), context=context, tolerance=0.05
    )
    last = {"mlp_norm": 1, None: 2} if context is autocast else {"mlp_norm": 2, None: 1}
    assert counts(report) == {"linear": 4, "gdpa": 2, "linear_norm": 2} | last


@either_precision
def test_the_dit_blocks_of_diffusers(context, graphs):
    attention = pytest.importorskip("diffusers.models.attention")

    class Blocks(nn.ModuleList):
        def forward(self, x, step):
            for block in self:
                x = block(x, timestep=step, class_labels=step)
            return x

    settings = {"norm_type": "ada_norm_zero", "num_embeds_ada_norm": 9, "attention_bias": True}
    settings |= {"activation_fn": "gelu-approximate", "norm_elementwise_affine": False}
    model = Blocks(attention.BasicTransformerBlock(16, 2, 8, **settings) for _ in range(2)).eval()
    report = check(model, torch.randn(3, 5, 16), torch.arange(3), context=context, tolerance=0.05)
    assert counts(report) == {None: 1, "gdpa": 2, "linear_norm": 2, "mlp_norm": 1}
    assert "mlp" in [each.function for each in report.layers]


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.25, **options)
    layer.self_attn.dropout = 0.0
    return perturb_vectors(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


class Masked(nn.Module):
    def __init__(self, model, masks):
        super().__init__()
        self.model, self.masks = model, masks

    def forward(self, x):
        return self.model(x, **self.masks)


MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": torch.arange(5) > torch.tensor([[1], [4], [2], [3], [0]])},
    "causal": {"mask": nn.Transformer.generate_square_subsequent_mask(5), "is_causal": True},
}


@pytest.mark.parametrize(
    ("batch_first", "norm_first", "masks", "context"),
    [
        (True, False, "padding", autocast),
        (True, True, "causal", torch.enable_grad),
        (False, False, "none", torch.enable_grad),
        (False, True, "padding", torch.enable_grad),
    ],
)
def test_transformer_encoder_in_training(batch_first, norm_first, masks, context, traced_graphs):
    model = Masked(encoder(batch_first=batch_first, norm_first=norm_first), MASKS[masks])
    report = check(
        model,
        torch.randn(5, 5, 16),
        context=context,
        tolerance=0.05 if context is autocast else 1e-4,
    )
    assert len(report.fused) == len(report.decisions) == 6, report


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoders_fast_path(norm_first, graphs):
    model = encoder(batch_first=True, norm_first=norm_first, activation="gelu").eval()
    report = check(model, torch.randn(5, 5, 16), context=torch.no_grad)
    assert len(report.fused) == len(report.decisions) == 6, report
    report = check(Masked(model, MASKS["padding"]), torch.randn(5, 5, 16), context=torch.no_grad)
    assert counts(report) == {None: 6}
