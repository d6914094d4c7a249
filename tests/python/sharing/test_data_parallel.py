"""Training steps on the global path, under DDP and FSDP2, with NCCL on the one GPU.

The model of contracts/test_distributed.py is too narrow for its CTAs to exchange statistics.
"""

import copy

import pytest
import torch
import torch.distributed as dist

from freenorm import nn
from support.families import REGROUPED, SHORT
from support.paths import BothPasses, kernels_run

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.distributed_checks import assert_same, options_on

pytestmark = pytest.mark.hopper

BATCH = (32, 1056, 512)


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.linears = nn.LinearNormLinear(512, 1024, 512, norm="layer", **options)
        self.attention = nn.FlashNormAttention(512, **options)

    def forward(self, x):
        q = self.linears(x).unflatten(-1, (4, 128))
        return self.attention(q, q[:, :128], q[:, -128:])


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("rank") / "store"), 1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=store, rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


def ddp(model, mesh):
    return DistributedDataParallel(model)


def fsdp2(model, mesh):
    for module in (model.linears, model.attention, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for x, upstream in batches:
        optimizer.zero_grad()
        with BothPasses("global").forced():
            model(x).backward(upstream.unflatten(-1, (4, 128)))
        optimizer.step()


@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_two_steps_match_those_of_the_bare_model(mesh, wrap):
    bare = Model(**options_on(mesh))
    wrapped = wrap(copy.deepcopy(bare), mesh)
    batches = torch.randn(2, 2, *BATCH, **options_on(mesh))
    train(bare, batches)
    launched = " ".join(kernels_run(lambda: train(wrapped, batches)))
    assert [kernel for kernel in (*REGROUPED, *SHORT) if kernel not in launched] == []
    assert_same(*([(it, it.grad) for it in model.parameters()] for model in (wrapped, bare)))
