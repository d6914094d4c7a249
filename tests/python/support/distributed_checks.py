"""One rank of the distributed tests. It runs every check, and reports each one's failure."""

import copy
import json
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import freenorm
from freenorm import RoPE, nn
from support.calls import as_tuple, map_tensors, without
from support.modules import CASES, inputs_for, randomized
from support.paths import as_hopper


def options_on(mesh):
    """The kernels take 16 bits. Elsewhere, fp64 leaves no room for a wrong factor."""
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else torch.float64
    return {"device": mesh.device_type, "dtype": dtype}


def assert_same(found, expected):
    found = map_tensors(lambda it: it.full_tensor() if isinstance(it, DTensor) else it, found)
    torch.testing.assert_close(found, expected)


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.qkv = nn.NormLinear(128, [128] * 3, norm="rms", **options)
        self.attention = nn.FlashNormAttention(128, **options)
        self.rest = torch.nn.Sequential(
            nn.LinearNorm(128, 128, norm="layer", **options),
            nn.NormMLP(128, 64, norm="rms", activation="silu", gated=True, **options),
            nn.LinearNormLinear(128, 64, 128, norm="layer", activation="gelu", **options),
            nn.RMSNorm(128, **options),
            nn.LayerNorm(128, **options),
        )

    def forward(self, x):
        heads = [each.unsqueeze(2) for each in self.qkv(x)]
        return self.rest(self.attention(*heads).squeeze(2))


def check_training(mesh, wrap):
    """Each rank has a part of the batch, and must end as one process with all of it does."""
    whole = Model(**options_on(mesh))
    parallel = wrap(copy.deepcopy(whole))
    batches = torch.randn(2, 4, 6, 128, **options_on(mesh))
    own = batches.chunk(mesh.size(), dim=1)[mesh.get_local_rank()]
    for model, data in ((whole, batches), (parallel, own)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in data:
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
    assert_same(list(parallel.parameters()), list(whole.parameters()))


def ddp_trains(mesh):
    check_training(mesh, DistributedDataParallel)


def fsdp2_trains(mesh):
    def wrap(model):
        for module in (model.qkv, model.attention, *model.rest, model):
            fully_shard(module, mesh=mesh)
        return model

    check_training(mesh, wrap)


def fsdp2_trains_in_mixed_precision(mesh):
    sharded = Model(device=mesh.device_type)
    whole = copy.deepcopy(sharded).bfloat16()
    fully_shard(sharded, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = torch.randn(2, 6, 128, device=mesh.device_type, dtype=torch.bfloat16)
    for model in (sharded, whole):
        model(x).sin().sum().backward()
    grads = [each.grad.bfloat16() for each in sharded.parameters()]
    assert_same(grads, [each.grad for each in whole.parameters()])


def fsdp2_on_a_child_is_refused(mesh):
    module = nn.LinearNorm(16, 16, norm="rms", device=mesh.device_type)
    fully_shard(module.linear, mesh=mesh)
    with pytest.raises((TypeError, ValueError), match=r"^linear .* would be skipped"):
        module(torch.randn(3, 16, device=mesh.device_type))


def distribute(tensor, mesh, placements):
    if not placements[0].is_partial():
        return distribute_tensor(tensor.clone(), mesh, placements)
    return DTensor.from_local(tensor / mesh.size(), mesh, placements)


def check_dtensors(mesh, function, tensors, placements):
    """Tensors are replicated, unless `placements` has them. Returns the first result."""

    def run(leaves):
        results = as_tuple(function(**leaves))
        whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in results]
        loss = sum(each.sin().sum() for each in whole)
        return *results, *torch.autograd.grad(loss, list(leaves.values()))

    replicated = [Replicate()] * mesh.ndim
    distributed = {
        name: distribute(each.detach(), mesh, placements.get(name, replicated)).requires_grad_()
        for name, each in tensors.items()
    }
    found = run(distributed)
    assert_same(found, run({name: it.detach().requires_grad_() for name, it in tensors.items()}))
    return found[0]


def every_module_keeps_its_tokens_sharded(mesh):
    for make in CASES.values():
        module = randomized(make(**options_on(mesh)))
        inputs = dict(zip("xkv", inputs_for(module, **options_on(mesh)), strict=False))

        def call(module=module, names=tuple(inputs), **tensors):
            arguments = tuple(tensors.pop(name) for name in names)
            return torch.func.functional_call(module, tensors, arguments)

        tensors = inputs | dict(module.named_parameters())
        for dimension in (0, 1):  # The second has 5 rows, so its shards are uneven.
            result = check_dtensors(mesh, call, tensors, {"x": [Shard(dimension)]})
            assert result.placements == (Shard(dimension),)


def linear_norm(**tensors):
    return freenorm.linear_norm(**tensors, norm="layer", return_sum=True)


def linear_norm_tensors(mesh, *rows):
    shapes = {"x": (*rows, 16), "weight": (8, 16), "bias": (8,), "norm_weight": (8,)}
    shapes |= {"residual": (*rows, 8), "post_residual": (*rows, 8)}
    return {name: torch.randn(shape, **options_on(mesh)) for name, shape in shapes.items()}


def other_placements_are_redistributed(mesh):
    tensors = linear_norm_tensors(mesh, 2, 5)
    for placements in [
        {},
        {"x": [Shard(2)], "weight": [Shard(1)]},
        {"x": [Partial()], "residual": [Shard(0)]},
        {"x": [Shard(1)], "residual": [Shard(0)], "weight": [Shard(0)], "bias": [Shard(0)]},
    ]:
        check_dtensors(mesh, linear_norm, tensors, placements)


def a_rank_may_have_no_tokens(mesh):
    check_dtensors(mesh, linear_norm, linear_norm_tensors(mesh, 1), {"x": [Shard(0)]})


def a_mesh_may_have_two_axes(mesh):
    grid = init_device_mesh(mesh.device_type, (1, mesh.size()))
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(2)]):
        check_dtensors(grid, linear_norm, linear_norm_tensors(mesh, 2, 5), {"x": placements})


def bert(x, **parameters):
    return freenorm.mlp_norm(x, **parameters, norm="layer", activation="gelu", residual=x)


def mlp_norm_keeps_its_tokens_sharded(mesh):
    shapes = {"x": (2, 5, 16), "up_weight": (8, 16), "down_weight": (16, 8), "up_bias": (8,)}
    tensors = {name: torch.randn(shape, **options_on(mesh)) for name, shape in shapes.items()}
    assert check_dtensors(mesh, bert, tensors, {"x": [Shard(1)]}).placements == (Shard(1),)


def linear_keeps_its_tokens_sharded(mesh):
    tensors = without(linear_norm_tensors(mesh, 2, 5), "norm_weight", "post_residual")
    result = check_dtensors(mesh, freenorm.linear, tensors, {"x": [Shard(1)]})
    assert result.placements == (Shard(1),)


def each_sample_keeps_its_scale_and_its_affine(mesh):
    tensors = without(linear_norm_tensors(mesh, 3, 5), "post_residual")
    shapes = {"branch_scale": (3, 5, 1), "norm_weight": (3, 1, 8), "norm_bias": (1, 1, 8)}
    tensors |= {name: torch.randn(shape, **options_on(mesh)) for name, shape in shapes.items()}
    alone = {"x": tensors["residual"], "weight": tensors["norm_weight"]}
    for dimension in (0, 1):
        check_dtensors(mesh, linear_norm, tensors, {"x": [Shard(dimension)]})
        check_dtensors(mesh, freenorm.rms_norm, alone, {"x": [Shard(dimension)]})
    x, scale = (torch.ones(shape, **options_on(mesh)) for shape in [(4, 3, 8), (2, 1, 8)])
    x, scale = distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(scale, mesh)
    with pytest.raises(ValueError, match=r"^branch_scale has shape \[2, 1, 8\]"):
        freenorm.rms_norm(x, branch_scale=scale)  # On two ranks, it would suit each shard.


def each_token_keeps_its_angles(mesh):
    shapes = {"x": (3, 5, 16), "weight": (32, 16), "gain": (8,)}
    tensors = {name: torch.randn(shape, **options_on(mesh)) for name, shape in shapes.items()}
    repeating, own = (torch.randn(2, *it, 4, **options_on(mesh)) for it in [(9,), (3, 5)])
    positions = torch.randint(9, (3, 5), device=mesh.device_type)
    for rope in [RoPE(*repeating), RoPE(*own), RoPE(*repeating, positions)]:

        def project(x, weight, gain, rope=rope):
            norm = freenorm.QKNorm("rms", gain, gain)
            return freenorm.linear(x, weight, head_dim=8, num_heads=(2, 1), qk_norm=norm, rope=rope)

        for dimension in (0, 1):
            result = check_dtensors(mesh, project, tensors, {"x": [Shard(dimension)]})
            assert result.placements == (Shard(dimension),)


def shards_drop_other_elements_and_replicas_the_same(mesh):
    ones = torch.ones(2 * mesh.size(), 256, **options_on(mesh))
    for placement, seed in [(Shard(0), 0), (Replicate(), mesh.get_local_rank())]:
        x = distribute_tensor(ones, mesh, [placement])
        torch.manual_seed(seed)
        local = freenorm.rms_norm(x, dropout=0.5, return_sum=True)[1].to_local()
        first, *others = DTensor.from_local(local[None], mesh, [Shard(0)]).full_tensor()
        assert 0.35 < first.eq(0).double().mean() < 0.65
        assert all(torch.equal(first, each) == placement.is_replicate() for each in others)


def an_input_that_is_the_residual_stays_one_tensor(mesh):
    """So it is gathered once, and its two gradients are added before they are rounded."""
    shapes = {"x": (200, 16), "up_weight": (8, 16), "down_weight": (16, 8)}
    options = {"device": mesh.device_type, "dtype": torch.bfloat16}
    tensors = {name: torch.randn(shape, **options) for name, shape in shapes.items()}
    check_dtensors(mesh, bert, tensors, {"x": [Shard(1)]})


def attention_gathers_what_it_cannot_divide(mesh):
    offsets = torch.tensor([0, 5, 6], device=mesh.device_type)
    for shape, dimension, options in [
        ((2, 6, 2, 8), 1, {"causal": True}),
        ((2, 6, 2, 8), 1, {"window": (1, 1)}),
        ((2, 6, 2, 8), 2, {}),
        ((1, 6, 2, 8), 0, {}),
        ((1, 6, 2, 8), 1, {}),
        ((6, 2, 8), 0, {"cu_seqlens_q": offsets}),
    ]:
        shapes = {"q": shape, "k": (2, 4, 2, 8), "v": (2, 4, 2, 8)}
        tensors = {name: torch.randn(each, **options_on(mesh)) for name, each in shapes.items()}
        attend = partial(freenorm.gdpa, **options)
        check_dtensors(mesh, attend, tensors, {"q": [Shard(dimension)], "k": [Shard(0)]})


def dtensors_trace_whole(mesh):
    compiled = torch.compile(linear_norm, fullgraph=True, backend="aot_eager")
    check_dtensors(mesh, compiled, linear_norm_tensors(mesh, 2, 6), {"x": [Shard(1)]})


def a_wrong_call_raises_on_every_rank(mesh):
    plain = linear_norm_tensors(mesh, 6)
    call = map_tensors(lambda it: distribute_tensor(it, mesh), plain)
    call["x"] = call["x"].redistribute(placements=[Shard(0)])
    with pytest.raises(TypeError, match=r"^bias is a plain tensor; expected a DTensor, like x"):
        linear_norm(**call | {"bias": plain["bias"]})
    short = call | {"residual": distribute_tensor(plain["residual"][:5], mesh)}
    with pytest.raises(ValueError, match=r"^residual has shape \[5, 8\]"):
        linear_norm(**short)
    with pytest.raises(ValueError, match=r"^residual has shape \[5, 8\]"):
        freenorm.explain(freenorm.linear_norm, **short, norm="rms")
    with pytest.raises((RuntimeError, NotImplementedError), match=r"DTensor|sharding"):
        linear_norm(**call | {"x": plain["x"]})
    assert freenorm.explain(freenorm.rms_norm, call["x"]) == freenorm.explain(
        freenorm.rms_norm, plain["x"]
    )


CHECKS = [
    ddp_trains,
    fsdp2_trains,
    fsdp2_trains_in_mixed_precision,
    fsdp2_on_a_child_is_refused,
    every_module_keeps_its_tokens_sharded,
    other_placements_are_redistributed,
    a_rank_may_have_no_tokens,
    a_mesh_may_have_two_axes,
    mlp_norm_keeps_its_tokens_sharded,
    linear_keeps_its_tokens_sharded,
    each_sample_keeps_its_scale_and_its_affine,
    each_token_keeps_its_angles,
    shards_drop_other_elements_and_replicas_the_same,
    an_input_that_is_the_residual_stays_one_tensor,
    attention_gathers_what_it_cannot_divide,
    dtensors_trace_whole,
    a_wrong_call_raises_on_every_rank,
]


def failures_of(check, mesh):
    """On a CPU, it runs as PyTorch operators and then through ours."""
    paths = [nullcontext()]
    if mesh.device_type == "cpu":
        paths = [] if check is dtensors_trace_whole else paths  # Tracing takes seconds.
        paths.append(as_hopper())
    failures = ""
    for path in paths:
        torch.manual_seed(0)
        try:
            with path:
                check(mesh)
        except (Exception, pytest.fail.Exception):
            failures += traceback.format_exc()
    return failures


def main(device, folder, rank, ranks):
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(str(folder / "store"), ranks),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=60),
    )
    mesh = init_device_mesh(device, (ranks,))
    report = {check.__name__: failures_of(check, mesh) for check in CHECKS}
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
