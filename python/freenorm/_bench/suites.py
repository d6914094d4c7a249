"""The operations and the shapes that the benchmark runs."""

from dataclasses import replace
from functools import partial
from typing import Any

from freenorm._bench.workloads import gemm
from freenorm._bench.workloads.attention import FlashNormAttention, Gdpa
from freenorm._bench.workloads.norms import Norm, NormBackward
from freenorm._bench.workloads.rows import Activation, RowWorkload
from freenorm._bench.workloads.workload import NORMS, Workload
from freenorm._calls.checks import NormKind

_LINEARS = (gemm.LinearNorm, gemm.NormLinear, gemm.LinearNormLinear, gemm.LinearNormBackward)
OPERATIONS: dict[str, type[Workload]] = {
    each.operation: each
    for each in (*_LINEARS, Norm, NormBackward, gemm.NormMLP, FlashNormAttention, Gdpa)
}
MEMORY_SUITES = ("memory", "attention_memory")  # These suites count bytes, and time nothing.


def _tall(operation: type[RowWorkload], widths: list[tuple[int, int]]) -> list[Workload]:
    return [operation(norm, 262144, k, n) for norm in NORMS for k, n in widths]


def _alone(operation: type[RowWorkload], widths: tuple[int, ...]) -> list[Workload]:
    return [operation(norm, 2**27 // n, n, n) for norm in NORMS for n in widths]


def _trained(workloads: list[Workload]) -> list[Workload]:
    return [replace(workload, trains=True) for workload in workloads]


def _self_attention(length: int, activation: str) -> dict[str, Any]:
    shape = {"batch": 131072 // length, "max_length": length, "heads": 4, "keys": length}
    return shape | {"dense": True, "activation": activation}


_ADS = [(k, n) for k in (512, 1024, 2048) for n in (512, 1024, 2048)]
_NARROW = [(n, n) for n in (64, 128, 256)]
_TRAINED = [(n, n) for n in (256, 512, 1024)]
_NORM_WIDTHS = (128, 768, 1024, 4096, 8192, 16384)
_AWKWARD_WIDTHS = (1001, 1152, 4097, 32768)  # Unaligned, leaving threads idle, or in two passes.
_PRE_LLM: list[Workload] = [
    gemm.NormLinear("layer", 32768, 768, 2304, has_extras=True),
    gemm.NormLinear("rms", 16384, 2048, 3072, has_extras=True),
    gemm.NormLinear("rms", 16384, 4096, 6144, has_extras=True),
]
_MLP: list[Workload] = [
    gemm.NormMLP("layer", 32768, 768, 3072, "gelu", has_extras=True),
    gemm.NormMLP("rms", 16384, 2048, 8192, "silu", has_extras=True),
]
# A fine-tuning step has 2,000 to 16,000 rows, which seldom fill whole tiles. Each entry has the
# norm, the rows, and the widths of the stream, of q, k and v together, and of the MLP.
_FINE_TUNED: list[tuple[NormKind, int, int, int, int]] = [
    ("layer", 2000, 768, 2304, 3072),
    ("layer", 6000, 1024, 3072, 4096),
    ("layer", 16000, 1024, 3072, 4096),
    ("rms", 4096, 2048, 3072, 8192),
    ("rms", 12000, 2048, 3072, 8192),
    ("rms", 2000, 4096, 6144, 14336),
    ("rms", 8192, 4096, 6144, 14336),
]
_ACTIVATED: list[Workload] = [
    gemm.NormLinear("layer", 6000, 1024, 1024, "gelu", has_extras=True),
    *(
        gemm.NormLinear(norm, m, k, hidden, "gelu" if norm == "layer" else "silu", has_extras=True)
        for norm, m, k, _, hidden in _FINE_TUNED
    ),
]
_MEMORY: list[tuple[type[RowWorkload], bool, Activation]] = [
    (Norm, False, None),
    (Norm, True, None),
    (gemm.LinearNorm, False, None),
    (gemm.LinearNorm, True, None),
    (gemm.NormLinear, False, None),
    (gemm.NormLinear, True, None),
    (gemm.NormLinear, False, "gelu"),
    (gemm.NormLinear, False, "relu"),
    (gemm.LinearNormLinear, False, None),
    (gemm.LinearNormLinear, True, "gelu"),
]

_packed = partial(FlashNormAttention, "layer", 768)
_ATTENTION: list[Workload] = [
    *(_packed(length, heads) for heads in (2, 3, 4) for length in (1000, 3000)),
    _packed(10000, 2),
    _packed(1000, 8),
]
_ATTENTION_SKEW: list[Workload] = [_packed(64, heads, outlier=200000) for heads in (2, 4)]
_ATTENTION_OPTIONS: list[Workload] = [
    _packed(1000, 4),
    Gdpa(None, 768, 1000, 4),
    _packed(1000, 4, has_extras=True),
    _packed(1000, 16),
    _packed(1000, 1),
]
_ATTENTION_LONG: list[Workload] = [
    _packed(1000, 4, keys=256),
    *(FlashNormAttention("layer", **_self_attention(n, "silu"), causal=True) for n in (1024, 4096)),
    *(FlashNormAttention("layer", **_self_attention(n, "softmax")) for n in (512, 2048)),
]

SUITES: dict[str, list[Workload]] = {
    "ads": _tall(gemm.LinearNorm, _ADS),
    "narrow": _tall(gemm.LinearNorm, _NARROW),
    "llm": [
        gemm.LinearNorm("layer", 32768, 768, 768, has_extras=True),
        gemm.LinearNorm("layer", 32768, 3072, 768, has_extras=True),
        gemm.LinearNorm("layer", 32768, 1152, 1152, has_extras=True),
        gemm.LinearNorm("rms", 16384, 2048, 2048, has_extras=True),
        gemm.LinearNorm("rms", 16384, 8192, 2048, has_extras=True),
        gemm.LinearNorm("rms", 16384, 4096, 4096, has_extras=True),
        gemm.LinearNorm("rms", 8192, 8192, 8192, has_extras=True),
    ],
    "fine_tune": [
        gemm.LinearNorm(norm, m, k, width, has_extras=True)
        for norm, m, width, _, hidden in _FINE_TUNED
        for k in (width, hidden)
    ],
    "pre_ads": _tall(gemm.NormLinear, _ADS),
    "pre_narrow": _tall(gemm.NormLinear, _NARROW),
    "pre_llm": _PRE_LLM,
    "pre_fine_tune": [
        gemm.NormLinear("layer", 6000, 1024, 1024, has_extras=True),
        *(gemm.NormLinear(norm, m, k, qkv, has_extras=True) for norm, m, k, qkv, _ in _FINE_TUNED),
    ],
    "pre_fine_tune_activated": _ACTIVATED,
    "decode": [gemm.NormLinear("rms", m, 4096, 6144, has_extras=True) for m in (1, 16, 64)],
    "back_ads": _tall(gemm.LinearNormBackward, _ADS),
    "back_narrow": _tall(gemm.LinearNormBackward, _NARROW),
    "back_fine_tune": [
        gemm.LinearNormBackward("layer", 6000, 1024, 1024, has_extras=True),
        *(
            gemm.LinearNormBackward(norm, m, k, width, has_extras=True)
            for norm, m, width, qkv, hidden in _FINE_TUNED
            for k in (qkv, hidden)
        ),
    ],
    "train": _trained(_tall(gemm.LinearNormLinear, _TRAINED)),
    "pre_train": _trained(_tall(gemm.NormLinear, _TRAINED) + _PRE_LLM),
    "pre_fine_tune_train": _trained(_ACTIVATED),
    "mlp": _MLP,
    "mlp_train": _trained(_MLP),
    "norm": _alone(Norm, _NORM_WIDTHS),
    "norm_backward": _alone(NormBackward, _NORM_WIDTHS),
    "norm_awkward": _alone(Norm, _AWKWARD_WIDTHS),
    "norm_backward_awkward": _alone(NormBackward, _AWKWARD_WIDTHS),
    "attention": _ATTENTION,
    "attention_skew": _ATTENTION_SKEW,
    "attention_options": _ATTENTION_OPTIONS,
    "attention_train": _trained(_ATTENTION),
    "attention_train_skew": _trained(_ATTENTION_SKEW),
    "attention_train_options": _trained(_ATTENTION_OPTIONS),
    "attention_long": _ATTENTION_LONG,
    "attention_long_train": _trained(_ATTENTION_LONG),
    "attention_long_alone": [
        Gdpa(None, **_self_attention(4096, activation)) for activation in ("softmax", "gelu_tanh")
    ],
    "memory": [
        operation(norm, 16384, 1024, 1024, activation, has_extras=has_extras, trains=True)
        for operation, has_extras, activation in _MEMORY
        for norm in NORMS
    ],
    "attention_memory": _trained(
        [_packed(1000, 4), _packed(1000, 4, has_extras=True), _packed(3000, 4)]
    ),
}
