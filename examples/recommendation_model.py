"""A Kunlun-style recommendation model in plain PyTorch, and the lines that fuse it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import freenorm

EPS = 1e-5  # FlashNormAttention's two norms share one.


@dataclass(frozen=True)
class Sizes:
    batch: int
    max_history: int
    features: int  # Of the candidate item. They become the keys and the values.
    heads: int
    head_size: int
    layers: int
    vocabulary: int


class Batch(NamedTuple):
    """The users' histories are packed end to end, with no padding."""

    items: Tensor  # [tokens]
    offsets: Tensor  # [users + 1]
    user: Tensor  # [tokens], whose history each token is in.
    features: Tensor  # [users, features]
    clicked: Tensor  # [users]


class Attention(nn.Module):
    """What FlashNormAttention computes. PyTorch's batched products need the histories padded."""

    def __init__(self, width: int, max_history: int) -> None:
        super().__init__()
        self.max_history = max_history
        self.pre_norm = nn.LayerNorm(width, EPS)
        self.post_norm = nn.RMSNorm(width, EPS)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens_q: Tensor) -> Tensor:
        token = torch.arange(len(q), device=q.device)
        user = torch.searchsorted(cu_seqlens_q, token, right=True) - 1
        place = user, token - cu_seqlens_q[user]
        normed = self.pre_norm(q.flatten(1)).view_as(q)
        padded = k.new_zeros(len(k), self.max_history, *q.shape[1:])
        padded = padded.index_put(place, normed.to(k.dtype))
        scores = torch.einsum("bqhd,bkhd->bhqk", padded, k) * q.shape[-1] ** -0.5
        attended = torch.einsum("bhqk,bkhd->bqhd", F.gelu(scores, approximate="tanh"), v)
        output: Tensor = self.post_norm((attended[place] + normed).flatten(1)).view_as(q) + q
        return output


class Layer(nn.Module):
    """Each item of a history attends to the candidate's features, then goes through an MLP."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.heads * sizes.head_size
        self.head_shape = sizes.heads, sizes.head_size
        self.keys = nn.Linear(width, width)
        self.values = nn.Linear(width, width)
        # `fuse` changes the types of these two.
        self.attention: Any = Attention(width, sizes.max_history)
        self.mlp: Any = nn.Sequential(
            nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU()
        )

    def fuse(self) -> None:
        """Replaces two modules with fused ones that have the same parameters."""
        pre_norm, post_norm = self.attention.pre_norm, self.attention.post_norm
        self.attention = freenorm.nn.FlashNormAttention.from_modules(pre_norm, post_norm)
        first, norm, second, _ = self.mlp
        self.mlp = freenorm.nn.LinearNormLinear.from_modules(first, norm, second, activation="silu")

    def forward(self, history: Tensor, offsets: Tensor, features: Tensor) -> Tensor:
        q, k, v = (
            each.unflatten(-1, self.head_shape)
            for each in (history, self.keys(features), self.values(features))
        )
        history = self.attention(q, k, v, cu_seqlens_q=offsets).flatten(1)
        output: Tensor = history + self.mlp(history)
        return output


class Recommender(nn.Module):
    """Gives the logit of each user's clicking on a candidate."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.heads * sizes.head_size
        self.embedding = nn.Embedding(sizes.vocabulary, width)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.head = nn.Linear(width, 1)

    def fuse(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Layer):
                layer.fuse()

    def forward(self, batch: Batch) -> Tensor:
        history, features = self.embedding(batch.items), self.embedding(batch.features)
        for layer in self.layers:
            history = layer(history, batch.offsets, features)
        votes = self.head(history).squeeze(1).float()
        totals: Tensor = votes.new_zeros(len(features)).index_add(0, batch.user, votes)
        return totals / batch.offsets.diff()
