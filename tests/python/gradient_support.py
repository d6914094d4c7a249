"""Takes the gradients of a call, and compares them with fp64."""

import itertools

import torch
from torch.utils.checkpoint import checkpoint

from support import MATRICES, VECTORS, as_tuple, assert_accurate, map_tensors, run, unfused

TENSORS = ("x", "weight", *VECTORS, *MATRICES)


def gradients(function, call, upstream, wanted=TENSORS):
    chosen = {name: call[name] for name in wanted if name in call}
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), chosen)
    results = function(call | leaves)
    upstream = [grad.to(result.dtype) for grad, result in zip(upstream, results, strict=True)]
    used = [pair for pair in zip(results, upstream, strict=True) if pair[0].requires_grad]
    flat = [leaf for each in leaves.values() for leaf in as_tuple(each)]
    return torch.autograd.grad([r for r, _ in used], flat, [g for _, g in used])


def correlated_upstream(call):
    """Random gradients would hide the terms that correct for the mean and the scale."""
    return [result + 0.5 + torch.randn_like(result) for result in unfused(call)]


def check_gradients(function, call, upstream):
    exact = gradients(unfused, map_tensors(torch.Tensor.double, call), upstream)
    assert_accurate(gradients(function, call, upstream), exact, gradients(unfused, call, upstream))


def check_every_subset(call, names):
    upstream = correlated_upstream(call)
    everything = dict(zip(names, gradients(run, call, upstream), strict=True))
    for size in range(1, len(names)):
        for wanted in itertools.combinations(names, size):
            for name, grad in zip(wanted, gradients(run, call, upstream, wanted), strict=True):
                assert torch.equal(grad, everything[name])


def check_checkpointing(call, reentrant):
    upstream = correlated_upstream(call)
    (expected,) = gradients(run, call, upstream, ["x"])
    x = call["x"].requires_grad_()
    (output,) = checkpoint(lambda x: run(call | {"x": x}), x, use_reentrant=reentrant)
    for _ in range(2):
        x.grad = None
        output.backward(upstream[0], retain_graph=True)
        assert torch.equal(x.grad, expected)


def check_autocast(call, device):
    upstream = correlated_upstream(call)
    exact = gradients(unfused, call, upstream)
    for region in (torch.bfloat16, torch.float16):
        with torch.autocast(device, region):
            assert run(call)[0].dtype == region
            grads = gradients(run, call, upstream)
        for grad, truth in zip(grads, exact, strict=True):
            assert grad.dtype == torch.float32
            assert (grad - truth).norm() < 2 * torch.finfo(region).eps * truth.norm()
