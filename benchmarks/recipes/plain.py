"""Models that are written in plain PyTorch."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.case import BF16, Case, vocabulary_for


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """From `[batch, length, heads, size]` to `[batch, length, width]`."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    left, right = x.chunk(2, -1)
    return torch.cat([left * cos + right * sin, right * cos - left * sin], -1).to(x.dtype)


def _angles(length: int, size: int) -> Tensor:
    frequencies = 10000.0 ** -(torch.arange(0, size, 2) / size)
    return torch.outer(torch.arange(length).float(), frequencies)[:, None]


class NanoGPTBlock(nn.Module):
    """With train.py's defaults: no biases and no dropout."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.c_attn = nn.Linear(width, 3 * width, bias=False)
        self.c_proj = nn.Linear(width, width, bias=False)
        self.c_fc = nn.Linear(width, 4 * width, bias=False)
        self.mlp_proj = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.c_attn(self.ln_1(x)).split(x.size(-1), dim=2)
        y = _attend(*(each.unflatten(2, (self.heads, -1)) for each in parts), is_causal=True)
        x = x + self.dropout(self.c_proj(y))
        x = x + self.dropout(self.mlp_proj(F.gelu(self.c_fc(self.ln_2(x)))))
        return x


class NanoGPT(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.h = nn.Sequential(*(NanoGPTBlock(width, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width, bias=False)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.wte.weight = self.lm_head.weight
        nn.init.normal_(self.wpe.weight, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.wte(ids) + self.wpe(torch.arange(ids.size(1), device=ids.device))
        logits = self.lm_head(self.ln_f(self.h(x)))
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


def _small_lm(model: type[nn.Module], sizes: tuple[int, ...], batch: int, tiny: bool) -> Case:
    sizes, batch = ((64, 4, 2, 128, 16), 2) if tiny else (sizes, batch)
    ids, targets = torch.randint(sizes[3], (2, batch, sizes[4]))
    return Case(model(*sizes), {"ids": ids.clone(), "targets": targets.clone()}, autocast=True)


nanogpt = partial(_small_lm, NanoGPT, (768, 12, 4, vocabulary_for(50304, 4, 12), 1024), 32)


def nanogpt_ddp(tiny: bool) -> Case:
    """One rank is enough for Dynamo to cut the graph at DDP's buckets."""
    case = nanogpt(tiny)
    backend = "gloo" if tiny else "nccl"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    with torch.device("cpu"):
        case.model = nn.parallel.DistributedDataParallel(case.model)
    return case


class KunlunBlock(nn.Module):
    """The article's PFFN block and an MLP, as written by someone who has not heard of freenorm."""

    def __init__(self, heads: int, size: int, keys: int) -> None:
        super().__init__()
        width = heads * size
        self.shape = keys, heads, size
        self.kv = nn.Linear(64, 2 * width, bias=False)
        self.before = nn.LayerNorm(width, elementwise_affine=False)
        self.after = nn.RMSNorm(width, 1e-5, elementwise_affine=False)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        _, heads, size = self.shape
        n = self.before(x)
        k, v = self.kv(context).chunk(2, dim=-1)
        q, k, v = (each.unflatten(-1, (heads, size)).transpose(1, 2) for each in (n, k, v))
        attended = F.gelu(q @ k.mT * size**-0.5, approximate="tanh") @ v
        x = x + self.after(attended.transpose(1, 2).flatten(2) + n)
        x = x + self.down(F.relu(self.norm(self.up(x))))
        return x


class Kunlun(nn.Module):
    def __init__(self, layers: int, *sizes: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(KunlunBlock(*sizes) for _ in range(layers))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, context)
        return x[:, ::16].float()


def kunlun(tiny: bool) -> Case:
    (batch, length), sizes = ((2, 16), (2, 16, 8)) if tiny else ((512, 512), (4, 128, 128))
    x = torch.randn(batch, length, sizes[0] * sizes[1], dtype=BF16)
    context = torch.randn(batch, sizes[2], 64, dtype=BF16)
    loss = partial(F.mse_loss, target=torch.randn(x[:, ::16].shape))
    return Case(Kunlun(2, *sizes).to(BF16), {"x": x, "context": context}, loss)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (nn.LayerNorm(width, 1e-6, False) for _ in range(2))
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(c)).chunk(6, dim=1)
        qkv = self.qkv(_modulate(self.norm1(x), shift1, scale1)).unflatten(2, (3, self.heads, -1))
        x = x + gate1.unsqueeze(1) * self.proj(_attend(*qkv.unbind(2)))
        hidden = F.gelu(self.fc1(_modulate(self.norm2(x), shift2, scale2)), approximate="tanh")
        x = x + gate2.unsqueeze(1) * self.fc2(hidden)
        return x


class DiT(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, length: int) -> None:
        super().__init__()
        self.embed, self.label = nn.Linear(16, width), nn.Embedding(1000, width)
        self.register_buffer("position", torch.randn(length, width))
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width, 1e-6, False)
        self.modulation, self.out = nn.Linear(width, 2 * width), nn.Linear(width, 16)

    def forward(self, patches: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        x, c = self.embed(patches) + self.position, self.label(labels)
        for block in self.blocks:
            x = block(x, c)
        x = _modulate(self.norm(x), *self.modulation(F.silu(c)).chunk(2, dim=1))
        return F.mse_loss(self.out(x).float(), noise)


def dit(tiny: bool) -> Case:
    """DiT-XL/2 at 256 pixels."""
    sizes, batch = ((64, 4, 2, 16), 2) if tiny else ((1152, 16, 3, 256), 96)
    patches, noise = (torch.randn(batch, sizes[3], 16) for _ in range(2))
    inputs = {"patches": patches, "labels": torch.randint(1000, (batch,)), "noise": noise}
    return Case(DiT(*sizes), inputs, autocast=True)


class DecodeBlock(nn.Module):
    """As gpt-fast, vLLM and SGLang lay it out: one weight for qkv, and one for gate and up."""

    keys: Tensor
    values: Tensor

    def __init__(self, width: int, hidden: int, size: int, batch: int, length: int) -> None:
        super().__init__()
        self.size, self.kv_heads = size, width // size // 4
        self.norm1, self.norm2 = (nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv = nn.Linear(width, width + width // 2, bias=False)
        self.o = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.register_buffer("keys", torch.randn(batch, self.kv_heads, length, size))
        self.register_buffer("values", torch.randn(batch, self.kv_heads, length, size))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(2, (-1, self.size))
        q, k, v = heads.split([4 * self.kv_heads, self.kv_heads, self.kv_heads], dim=2)
        self.keys[:, :, position] = _rotate(k, cos, sin).transpose(1, 2)
        self.values[:, :, position] = v.transpose(1, 2)
        groups = _rotate(q, cos, sin).view(x.size(0), self.kv_heads, 4, self.size)
        y = F.scaled_dot_product_attention(groups, self.keys, self.values)  # The cache is full.
        x = x + self.o(y.reshape(x.shape))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=-1)
        x = x + self.down(F.silu(gate) * up)
        return x


class Decoder(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, layers: int, vocabulary: int, *sizes: int) -> None:
        super().__init__()
        width, _, size, _, length = sizes
        self.embed, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-5)
        self.blocks = nn.ModuleList(DecodeBlock(*sizes) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.register_buffer("cos", _angles(length, size).cos())
        self.register_buffer("sin", _angles(length, size).sin())

    def forward(self, ids: Tensor, position: Tensor) -> Tensor:
        x, cos, sin = self.embed(ids), self.cos[position], self.sin[position]
        for block in self.blocks:
            x = block(x, position, cos, sin)
        logits: Tensor = self.head(self.norm(x))
        return logits


def decode(tiny: bool) -> Case:
    """One token for each of 16 sequences at Llama 3 8B's widths, in a CUDA graph."""
    layers, vocabulary = (2, 128) if tiny else (3, vocabulary_for(128256, 3, 32))
    sizes = (64, 128, 16, 2, 16) if tiny else (4096, 14336, 128, 16, 1024)
    model = Decoder(layers, vocabulary, *sizes).to(BF16)
    ids, position = torch.randint(vocabulary, (sizes[3], 1)), torch.tensor([sizes[4] - 1])
    return Case(model, {"ids": ids, "position": position}, trains=False, is_captured=True)
