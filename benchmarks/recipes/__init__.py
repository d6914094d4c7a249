"""Training and serving recipes as people run them.

Nothing is downloaded. Widths and token counts are real, and the depth is 2 to 4 layers. Call a
recipe under `torch.device(...)`. With `tiny`, it makes the same model at a CPU's sizes.
"""

from collections.abc import Callable
from functools import partial

from recipes.case import Case
from recipes.packaged import LLAMA_1B, LLAMA_8B, QWEN3_06B, bert, causal_lm, gpt2, timm_vit
from recipes.plain import decode, dit, kunlun, nanogpt, nanogpt_ddp

_llama = partial(causal_lm, "llama", LLAMA_1B)
RECIPES: dict[str, Callable[[bool], Case]] = {
    "gpt2_amp_dropout": gpt2,
    "bert_amp_dropout_pad": bert,
    "llama1b_bf16": _llama,
    "llama1b_amp_ckpt_pad": partial(_llama, autocast=True, checkpoints=True, padded=True),
    "llama1b_lora": partial(_llama, autocast=True, lora=True, padded=True, checkpoints=True),
    "qwen3_amp": partial(causal_lm, "qwen3", QWEN3_06B, autocast=True),
    "qwen3_bf16_ckpt": partial(causal_lm, "qwen3", QWEN3_06B, checkpoints=True),
    "nanogpt_amp": nanogpt,
    "nanogpt_amp_ddp": nanogpt_ddp,
    "dit_amp": dit,
    "timm_vit_amp": timm_vit,
    "kunlun_bf16": kunlun,
    "llama8b_prefill": partial(causal_lm, "llama", LLAMA_8B, prefill=True),
    "llama8b_decode": decode,
}
