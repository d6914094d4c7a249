"""The backend on the classes of `transformers`, unchanged."""

import copy

import pytest
import torch
from torch import nn

import freenorm
from support.backend import (
    assert_close_in_norm,
    autocast,
    check,
    counts,
    options_of,
    perturb_vectors,
)

pytest_plugins = ["support.compile_fixtures"]
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = SIZES | {"intermediate_size": 48, "attention_probs_dropout_prob": 0.0}
TEXT = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
DECODER = SIZES | TEXT | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
GPT2_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")

MODELS = {
    "bert": ("BertModel", ENCODER | TEXT | {"hidden_dropout_prob": 0.0}),
    "vit": ("ViTModel", ENCODER | {"image_size": 8, "patch_size": 4}),
    "gpt2": ("GPT2LMHeadModel", SIZES | TEXT | dict.fromkeys(GPT2_DROPOUTS, 0.0)),
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma3": ("Gemma3ForCausalLM", DECODER | {"sliding_window": 4}),
    "phi3": ("Phi3ForCausalLM", DECODER | {"pad_token_id": 0, "partial_rotary_factor": 0.5}),
}
# How many norms and attentions each function takes. None counts those that are left.
PRE_NORM = {"linear_norm": 2, "mlp_norm": 2, "gdpa": 2}
FUSED = {
    "bert": PRE_NORM | {None: 1},
    "vit": PRE_NORM | {"norm_linear": 1},
    "gpt2": PRE_NORM | {"norm_linear": 1},
    "llama": PRE_NORM | {None: 1},
    "qwen3": PRE_NORM | {"linear": 4, None: 1},
    "gemma3": {"linear_norm": 4, "mlp_norm": 4, "linear": 4, "gdpa": 2, None: 1},
    "phi3": PRE_NORM | {None: 1},
}
ROTATED = ("llama", "qwen3", "gemma3", "phi3")


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def build(name, **changes):
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings | changes, initializer_range=0.1)
    return FirstOutput(perturb_vectors(model_class(config)))


def example(name):
    return torch.randn(5, 3, 8, 8) if name == "vit" else torch.randint(1, 40, (3, 7))


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_matches_and_the_parameters_are_untouched(name, traced_graphs):
    model = build(name)
    before = {key: (x.data_ptr(), x.clone()) for key, x in model.state_dict().items()}
    assert counts(check(model, example(name))) == FUSED[name]
    rotations = [each for each in options_of(traced_graphs[0], freenorm.linear) if "rope" in each]
    assert len(rotations) == 2 * (name in ROTATED)
    after = model.state_dict()
    assert list(after) == list(before)
    for key, (address, values) in before.items():
        assert after[key].data_ptr() == address
        assert torch.equal(after[key], values)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_same_norms_fuse_in_bf16_with_dynamic_shapes(name, graphs):
    model, x = build(name).bfloat16().eval(), example(name)
    report = check(model, x, context=torch.no_grad, tolerance=0.03, dynamic=True)
    assert counts(report) == FUSED[name]


def test_under_autocast_the_residual_stream_stays_in_fp32(graphs):
    model = build("llama", num_hidden_layers=1)
    report = check(model, example("llama"), context=autocast, tolerance=0.05)
    assert counts(report) == {"linear_norm": 1, "mlp_norm": 1, "gdpa": 1, None: 1}


def test_dropout_runs_in_the_gemm_before_it(graphs):
    report = check(build("gpt2", **dict.fromkeys(GPT2_DROPOUTS[:2], 0.2)), example("gpt2"))
    assert counts(report) == FUSED["gpt2"]


def test_a_pretrained_model_keeps_its_logits(graphs):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be fetched: {error}")
    tokens = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 11, 290]])
    with torch.no_grad(), freenorm.record_fusions() as report:
        logits = torch.compile(model, backend="freenorm")(tokens).logits
        torch.testing.assert_close(logits, model(tokens).logits, rtol=1e-4, atol=1e-3)
    assert len(report.fused) == len(report.decisions) == 13 + 6


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_models_own_gradient_checkpointing(is_reentrant, traced_graphs):
    model = build("bert")
    model.model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    twin, x = copy.deepcopy(model), example("bert")
    with freenorm.record_fusions() as report:
        for each in (torch.compile(model, backend="freenorm"), twin):
            each(x).sin().sum().backward()  # The reentrant kind refuses `autograd.grad`.
    assert_close_in_norm(*([p.grad for p in each.parameters()] for each in (model, twin)), 1e-4)
    assert len(report.fused) >= 4


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_generating_with_a_cache_and_padding_gives_the_same_logits(name, graphs):
    model, x = build(name, use_cache=True).model.eval(), example(name)
    mask = (torch.arange(7) >= torch.tensor([[0], [2], [5]])).long()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": mask, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(x, **options).logits
    model.forward = torch.compile(model.forward, backend="freenorm")
    with freenorm.record_fusions() as report:
        torch.testing.assert_close(model.generate(x, **options).logits, expected)
    assert len(report.fused) >= 10  # The prompt's graph, and that of a step.
