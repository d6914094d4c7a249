"""Records what some of GPT-2's LayerNorms see, for the tests: record_activations.py FILE.

The model is OpenAI's, `openai-community/gpt2` on Hugging Face, under its modified MIT licence.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
TEXT = (
    "The harbour was quiet that morning. Two boats had gone out before dawn, and the third lay on"
    " its side in the mud, waiting for a new mast."
)
OUTPUTS = 48  # Of each linear layer.
# Each norm, with the linear layer that reads it. The massive channels appear in the third block.
PAIRS = {
    "transformer.h.3.ln_1": "transformer.h.3.attn.c_attn",
    "transformer.h.10.ln_2": "transformer.h.10.mlp.c_fc",
    "transformer.ln_f": "lm_head",
}


def record(pairs: dict[str, str], text: str, outputs: int) -> dict[str, dict[str, Tensor]]:
    """For each norm, the tensors of a call of `norm_linear`, in fp16."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    inputs: dict[torch.nn.Module, Tensor] = {}
    for name in pairs:
        model.get_submodule(name).register_forward_pre_hook(
            lambda norm, arguments: inputs.update({norm: arguments[0][0]})
        )
    model(**AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt"))
    calls = {}
    for name, reader in pairs.items():
        norm, weight = model.get_submodule(name), model.get_submodule(reader).weight
        weight = weight if reader == "lm_head" else weight.T
        call = {
            "x": inputs[norm],
            "weight": weight[:: len(weight) // outputs][:outputs],
            "norm_weight": norm.weight,
            "norm_bias": norm.bias,
        }
        calls[name] = {key: tensor.detach().half().contiguous() for key, tensor in call.items()}
    return calls


if __name__ == "__main__":
    torch.save(record(PAIRS, TEXT, OUTPUTS), sys.argv[1])
