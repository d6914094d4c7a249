"""The operations and the shapes that the benchmark runs."""

from dataclasses import replace
from functools import partial
from typing import Any

from freenorm._bench.workloads.attention import FlashNormAttention, Gdpa
from freenorm._bench.workloads.gemm import (
    LinearNorm,
    LinearNormBackward,
    LinearNormLinear,
    NormLinear,
)
from freenorm._bench.workloads.long_attention import LongBlock, LongGdpa
from freenorm._bench.workloads.mlp import NormMLP
from freenorm._bench.workloads.norms import Norm, NormBackward
from freenorm._bench.workloads.rows import Activation, RowWorkload
from freenorm._bench.workloads.workload import NORMS, Workload

Operation = type[RowWorkload]

OPERATIONS: dict[str, Operation] = {
    each.operation: each
    for each in (LinearNorm, NormLinear, LinearNormLinear, LinearNormBackward, Norm, NormBackward)
}
ALL_OPERATIONS: dict[str, type[Workload]] = {
    **OPERATIONS,
    NormMLP.operation: NormMLP,
    FlashNormAttention.operation: FlashNormAttention,
    Gdpa.operation: Gdpa,
}

MEMORY = "memory"
ATTENTION_MEMORY = "attention_memory"
MEMORY_SUITES = (MEMORY, ATTENTION_MEMORY)  # These count bytes, and time nothing.

_ADS_ROWS = 262144
_ADS_BATCH = 768
_TRAINED_WIDTHS = (256, 512, 1024)
_NORM_ELEMENTS = 1 << 27
_DENSE_TOKENS = 131072


def _ads(operation: Operation) -> list[Workload]:
    widths = (512, 1024, 2048)
    return [operation(norm, _ADS_ROWS, k, n) for norm in NORMS for k in widths for n in widths]


def _square(
    operation: Operation, widths: tuple[int, ...] = (64, 128, 256), trains: bool = False
) -> list[Workload]:
    return [operation(norm, _ADS_ROWS, n, n, trains=trains) for norm in NORMS for n in widths]


def _pre_llm(trains: bool = False) -> list[Workload]:
    return [
        NormLinear("layer", 32768, 768, 2304, True, trains=trains),
        NormLinear("rms", 16384, 2048, 3072, True, trains=trains),
        NormLinear("rms", 16384, 4096, 6144, True, trains=trains),
    ]


def _mlp() -> list[Workload]:
    return [
        NormMLP("layer", 32768, 768, 3072, True, "gelu"),
        NormMLP("rms", 16384, 2048, 8192, True, "silu"),
    ]


def _alone(operation: Operation) -> list[Workload]:
    widths = (128, 768, 1024, 4096, 8192, 16384)
    return [operation(norm, _NORM_ELEMENTS // n, n, n) for norm in NORMS for n in widths]


def _attention() -> list[Workload]:
    shapes = [(length, heads) for heads in (2, 3, 4) for length in (1000, 3000)]
    shapes += [(10000, 2), (1000, 8)]
    return [FlashNormAttention("layer", _ADS_BATCH, length, heads) for length, heads in shapes]


def _trained(workloads: list[Workload]) -> list[Workload]:
    return [replace(workload, trains=True) for workload in workloads]


def _attention_skew() -> list[Workload]:
    return [FlashNormAttention("layer", _ADS_BATCH, 64, heads, outlier=200000) for heads in (2, 4)]


def _attention_options() -> list[Workload]:
    return [
        FlashNormAttention("layer", _ADS_BATCH, 1000, 4),
        Gdpa(_ADS_BATCH, 1000, 4),
        FlashNormAttention("layer", _ADS_BATCH, 1000, 4, affine=True),
        FlashNormAttention("layer", _ADS_BATCH, 1000, 16),
        FlashNormAttention("layer", _ADS_BATCH, 1000, 1),
    ]


def _self_attention(length: int) -> dict[str, Any]:
    batch = _DENSE_TOKENS // length
    return {"batch": batch, "max_length": length, "heads": 4, "keys": length, "dense": True}


def _attention_long() -> list[Workload]:
    block = partial(LongBlock, "layer")
    return [
        block(_ADS_BATCH, 1000, 4, keys=256),
        *(block(**_self_attention(n), activation="silu", causal=True) for n in (1024, 4096)),
        *(block(**_self_attention(n), activation="softmax") for n in (512, 2048)),
    ]


def _attention_long_alone() -> list[Workload]:
    return [LongGdpa(**_self_attention(4096), activation=each) for each in ("softmax", "gelu_tanh")]


def _attention_memory() -> list[Workload]:
    return [
        FlashNormAttention("layer", _ADS_BATCH, length, 4, affine=affine, trains=True)
        for length, affine in ((1000, False), (1000, True), (3000, False))
    ]


def _memory() -> list[Workload]:
    variants: list[tuple[Operation, bool, Activation]] = [
        (Norm, False, None),
        (Norm, True, None),
        (LinearNorm, False, None),
        (LinearNorm, True, None),
        (NormLinear, False, None),
        (NormLinear, True, None),
        (NormLinear, False, "gelu"),
        (NormLinear, False, "relu"),
        (LinearNormLinear, False, None),
        (LinearNormLinear, True, "gelu"),
    ]
    return [
        operation(norm, 16384, 1024, 1024, extras, trains=True, activation=activation)
        for operation, extras, activation in variants
        for norm in NORMS
    ]


SUITES: dict[str, list[Workload]] = {
    "ads": _ads(LinearNorm),
    "narrow": _square(LinearNorm),
    "llm": [
        LinearNorm("layer", 32768, 768, 768, True),
        LinearNorm("layer", 32768, 3072, 768, True),
        LinearNorm("layer", 32768, 1152, 1152, True),
        LinearNorm("rms", 16384, 2048, 2048, True),
        LinearNorm("rms", 16384, 8192, 2048, True),
        LinearNorm("rms", 16384, 4096, 4096, True),
        LinearNorm("rms", 8192, 8192, 8192, True),
    ],
    "pre_ads": _ads(NormLinear),
    "pre_narrow": _square(NormLinear),
    "pre_llm": _pre_llm(),
    "decode": [NormLinear("rms", m, 4096, 6144, True) for m in (1, 16, 64)],
    "back_ads": _ads(LinearNormBackward),
    "back_narrow": _square(LinearNormBackward),
    "train": _square(LinearNormLinear, _TRAINED_WIDTHS, trains=True),
    "pre_train": _square(NormLinear, _TRAINED_WIDTHS, trains=True) + _pre_llm(trains=True),
    "mlp": _mlp(),
    "mlp_train": _trained(_mlp()),
    "norm": _alone(Norm),
    "norm_backward": _alone(NormBackward),
    "attention": _attention(),
    "attention_skew": _attention_skew(),
    "attention_options": _attention_options(),
    "attention_train": _trained(_attention()),
    "attention_train_skew": _trained(_attention_skew()),
    "attention_train_options": _trained(_attention_options()),
    "attention_long": _attention_long(),
    "attention_long_train": _trained(_attention_long()),
    "attention_long_alone": _attention_long_alone(),
    MEMORY: _memory(),
    ATTENTION_MEMORY: _attention_memory(),
}
