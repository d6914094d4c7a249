"""The fixtures of the compile backend's tests, which load this as a plugin."""

import logging

import pytest
import torch

from freenorm._compile import backend
from support.backend import drop_fixed_columns, pretend_planner, replace_inductor


@pytest.fixture
def fresh_dynamo(monkeypatch):
    # pytest attaches a handler to a logger that does not propagate, which starts PyTorch's tracing.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    monkeypatch.setattr(backend, "_may_warn", False)
    torch.compiler.reset()


@pytest.fixture
def planner(monkeypatch, fresh_dynamo):
    drop_fixed_columns(monkeypatch)
    with pretend_planner(monkeypatch):
        yield


@pytest.fixture
def graphs(monkeypatch, planner):
    """Runs each rewritten graph as it is."""
    return replace_inductor(monkeypatch, "eager")


@pytest.fixture
def traced_graphs(monkeypatch, planner):
    """Takes each rewritten graph through functionalization and autograd, as Inductor does."""
    return replace_inductor(monkeypatch, "aot_eager")
