"""The models whose training steps are timed, each compiled with and without freenorm."""

import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freenorm._bench.baselines.attention import between_norms, triton_attention
from freenorm._bench.timing import Inputs

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from recommendation import SIZES, generate
from recommendation_model import Attention, Batch, Recommender

OURS = "freenorm"


class Case(NamedTuple):
    """The models are equal at first, and share no parameters."""

    models: Mapping[str, nn.Module]  # By the table's column.
    inputs: Inputs
    loss: Callable[[nn.Module, Inputs], Tensor]


class _TritonAttention(Attention):
    """The example's attention on a tuned kernel, which pads nothing and stores no scores."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens_q: Tensor) -> Tensor:
        rest = k, v, cu_seqlens_q, len(q), "gelu_tanh", False
        return between_norms(q, self.pre_norm, lambda q: triton_attention(q, *rest), self.post_norm)


def recommender(size_name: str) -> Case:
    sizes = SIZES[size_name]
    plain = Recommender(sizes)
    tuned, fused = copy.deepcopy(plain), copy.deepcopy(plain)
    fused.fuse()
    for module in tuned.modules():
        if isinstance(module, Attention):
            module.__class__ = _TritonAttention  # It keeps its norms.

    def loss(model: nn.Module, inputs: Inputs) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(Batch(**inputs)), inputs["clicked"].float())

    models = {"compiled": plain, "triton": tuned, OURS: fused}
    return Case(models, generate(sizes, seed=0)._asdict(), loss)


def _unmasked_attention() -> str:
    """Registers SDPA under a name that has no mask function, and returns that name.

    Under torch.compile, `transformers` builds a mask even when it is given none, which rules out
    the fastest kernels. Without one, it passes `is_causal` for a decoder.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    return "unmasked"


def transformer(
    name: str, batch: int, length: int | None, unmasked: bool = False, **settings: Any
) -> Case:
    """A `transformers` base model, with no task's head. Without a `length`, it takes images."""
    import transformers  # The recommender runs without it.

    if unmasked:
        settings["attn_implementation"] = _unmasked_attention()
    model_class = getattr(transformers, f"{name}Model")
    model = model_class(model_class.config_class(**settings))
    config = model.config
    if length:
        x = torch.randint(config.vocab_size, (batch, length))
    else:
        x = torch.randn(batch, config.num_channels, config.image_size, config.image_size)

    def loss(model: nn.Module, inputs: Inputs) -> Tensor:
        return F.mse_loss(model(inputs["x"])[0], inputs["target"])

    tokens = length or (config.image_size // config.patch_size) ** 2 + 1
    inputs = {"x": x, "target": torch.randn(batch, tokens, config.hidden_size)}
    return Case({"compiled": model, OURS: copy.deepcopy(model)}, inputs, loss)


_NO_DROPOUT: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_NO_GPT2_DROPOUT: dict[str, Any] = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_LLAMA_1B: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "num_hidden_layers": 4,  # Of the model's 16.
}
_decoder = partial(transformer, use_cache=False)
# BERT, ViT and GPT-2 have their classes' default sizes, and at least 32768 tokens.
_TRANSFORMERS = {
    "bert": partial(transformer, "Bert", batch=64, length=512, **_NO_DROPOUT),
    "vit": partial(transformer, "ViT", batch=168, length=None, **_NO_DROPOUT),
    "gpt2": partial(_decoder, "GPT2", batch=32, length=1024, **_NO_GPT2_DROPOUT),
    "llama": partial(_decoder, "Llama", batch=8, length=2048, **_LLAMA_1B),
}
CASES: dict[str, Callable[..., Case]] = {
    "recommender": partial(recommender, size_name="article"),
    **_TRANSFORMERS,
    **{f"{name}_unmasked": partial(make, unmasked=True) for name, make in _TRANSFORMERS.items()},
}
