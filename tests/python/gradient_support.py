"""Takes the gradients of a call, and compares them with fp64."""

import torch

from support import MATRICES, VECTORS, as_tuple, assert_accurate, map_tensors, unfused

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
