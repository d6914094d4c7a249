"""Models from `transformers`, `peft` and `timm`, with random weights."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.case import BF16, Case, vocabulary_for


def _tokens(vocabulary: int, batch: int, length: int, padded: bool = False) -> dict[str, Tensor]:
    """What a collator gives: padded sequences have from half the length to all of it."""
    ids = torch.randint(3, vocabulary, (batch, length))
    lengths = torch.linspace(length, length // 2 if padded else length, batch).long()
    mask = torch.arange(length) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def _loss(output: Any) -> Any:
    return output.loss


LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "vocab_size": vocabulary_for(128256, 2, 16),
    "tie_word_embeddings": True,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "vocab_size": vocabulary_for(128256, 2, 32),
}
QWEN3_06B = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 3,
    "vocab_size": vocabulary_for(151936, 3, 28),
    "tie_word_embeddings": True,
}
_TINY_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "vocab_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def causal_lm(
    family: str,
    sizes: dict[str, Any],
    tiny: bool,
    *,
    autocast: bool = False,
    padded: bool = False,
    checkpoints: bool = False,
    lora: bool = False,
    prefill: bool = False,
    **settings: Any,
) -> Case:
    """With `autocast`, Trainer(bf16=True): fp32 weights, or under LoRA a bf16 base."""
    import transformers

    sizes = (_TINY_DECODER if tiny else sizes) | settings
    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    dtype = torch.float32 if autocast and not lora else BF16
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    inputs: dict[str, Any] = _tokens(config.vocab_size, *((2, 16) if tiny else (8, 2048)), padded)
    if checkpoints:
        model.gradient_checkpointing_enable()
    if lora:
        import peft

        adapter = peft.LoraConfig(
            r=16,
            lora_alpha=32,
            lora_dropout=0.05,
            task_type="CAUSAL_LM",
            target_modules="all-linear",
        )
        model = peft.get_peft_model(model, adapter)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # At zero, lora_A would have no gradient.
                nn.init.normal_(parameter, std=0.02)
    if prefill:
        inputs = {"input_ids": inputs["input_ids"], "logits_to_keep": 1}
        return Case(model, inputs, lambda output: output.logits, trains=False)
    return Case(model, inputs, _loss, autocast, is_random=lora)


def gpt2(tiny: bool) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 4, "vocab_size": vocabulary_for(50257, 4, 12)}
    if tiny:
        sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 128}
    config = GPT2Config(use_cache=False, bos_token_id=1, eos_token_id=2, **sizes)
    inputs = _tokens(config.vocab_size, *((2, 16) if tiny else (32, 1024)))
    return Case(GPT2LMHeadModel(config), inputs, _loss, autocast=True, is_random=True)


def bert(tiny: bool) -> Case:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"num_hidden_layers": 3, "vocab_size": vocabulary_for(30522, 3, 12)}
    if tiny:
        sizes = {
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "vocab_size": 128,
        }
    batch, length = (2, 16) if tiny else (80, 512)
    inputs = _tokens(sizes["vocab_size"], batch, length, padded=True)
    inputs["labels"] = torch.randint(2, (batch,))
    model = BertForSequenceClassification(BertConfig(**sizes))
    return Case(model, inputs, _loss, autocast=True, is_random=True)


def timm_vit(tiny: bool) -> Case:
    """DeiT III's ViT-B/16, with LayerScale and DropPath."""
    from timm.models.vision_transformer import VisionTransformer

    sizes = {"img_size": 32, "embed_dim": 64, "num_heads": 4, "depth": 2} if tiny else {"depth": 4}
    model = VisionTransformer(init_values=0.1, drop_path_rate=0.1, **sizes)
    batch, side = (4, 32) if tiny else (168, 224)
    loss = partial(F.cross_entropy, target=torch.randint(1000, (batch,)))
    inputs = {"x": torch.randn(batch, 3, side, side)}
    return Case(model, inputs, loss, autocast=True, is_random=True)
