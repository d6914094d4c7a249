"""DDP, FSDP2 and DTensors: on two gloo processes, and on one GPU with NCCL."""

import json
import os
import subprocess
import sys

import pytest
import torch

import freenorm

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from support import distributed_checks

RANKS = {"cpu": 2, "cuda": 1}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def reports(request, tmp_path_factory):
    """Starting PyTorch outweighs the checks, so one set of processes runs them all."""
    folder, ranks = tmp_path_factory.mktemp("ranks"), RANKS[request.param]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    command = [sys.executable, distributed_checks.__file__, request.param, folder]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("check", [check.__name__ for check in distributed_checks.CHECKS])
def test_on_every_rank(reports, check):
    for report in reports:
        if report[check]:
            pytest.fail(report[check], pytrace=False)


def test_no_two_functions_share_a_limit_on_recompilations():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for function in (freenorm.rms_norm, freenorm.layer_norm):
            torch.compile(function, fullgraph=True, backend="eager")(torch.randn(3, 8))
