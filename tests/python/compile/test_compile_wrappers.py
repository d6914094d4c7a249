"""The backend under what people wrap a model in."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import freenorm
from support.backend import (
    SCALAR_CODE,
    Block,
    assert_close_in_norm,
    autocast,
    check,
    counts,
    functions,
    perturb_vectors,
    residual_block,
    rows,
    two_mlps,
)

pytest_plugins = ["support.compile_fixtures"]
transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(21).view(3, 7)
WHOLE = {None: 1, "gdpa": 2, "linear_norm": 2, "mlp_norm": 2}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 40}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False, initializer_range=0.1)
    return perturb_vectors(transformers.LlamaForCausalLM(config))


def gradients(model, function=None):
    torch.manual_seed(1)
    (model if function is None else function)(input_ids=TOKENS, labels=TOKENS).loss.backward()
    found = [each.grad for each in model.parameters() if each.requires_grad]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def compare(model, twin, function=None):
    """`model` is compiled, or `function` runs it. Returns the report."""
    with freenorm.record_fusions() as report:
        assert_close_in_norm(gradients(model, function), gradients(twin), 1e-4)
    assert "the rewrite failed" not in str(report)
    return report


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_cuts_the_graph_only_between_our_calls(traced_graphs, one_rank):
    model = llama()
    twin, wrapped = (
        copy.deepcopy(model),
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
        assert counts(compare(model, twin, torch.compile(wrapped, backend="freenorm"))) == WHOLE
    assert len(traced_graphs) >= 4


@pytest.mark.parametrize("is_sharded", [False, True], ids=["plain", "fsdp2"])
def test_blocks_that_are_compiled_one_by_one(is_sharded, traced_graphs, one_rank):
    model = llama()
    twin = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.compile(backend="freenorm")
    for module in [*model.model.layers, model] * is_sharded:
        fully_shard(module)
    assert functions(compare(model, twin)) == ["norm_linear", "gdpa", "norm_mlp"]


def test_rope_is_followed_into_a_checkpoint(traced_graphs):
    model = llama()
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        report = compare(model, twin, torch.compile(model, backend="freenorm"))
    assert sum("rope" in each.reason for each in report.layers) == 2, report


def test_a_nested_compile_region(traced_graphs):
    region = torch.compiler.nested_compile_region(residual_block)
    model = Block(lambda m, x: region(m, region(m, x)))
    assert set(functions(check(model, rows()))) == {"linear_norm_linear"}


def costs(model, backend):
    """The FLOPs of a backward pass, and the bytes that are saved for it."""
    compiled, saved = torch.compile(model, backend=backend), {}

    def keep(tensor):
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = compiled(rows(8, 50).requires_grad_()).sin().sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return counter.get_total_flops(), sum(saved.values())


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ([torch.ops.aten.addmm.default], ["norm_linear", None, "norm_linear"]),
        ([torch.ops.aten.bmm.default], ["linear_norm", "mlp_norm", "norm_mlp"]),
    ],
    ids=["products", "no_products"],
)
def test_a_selective_policy_governs_our_operators(saved, expected, traced_graphs):
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    model = Block(
        partial(checkpoint.checkpoint, two_mlps, use_reentrant=False, context_fn=contexts)
    )
    report = check(model, rows())
    assert functions(report) == expected, report
    ours, theirs = (costs(model, backend) for backend in ("freenorm", "aot_eager"))
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, WHOLE | {None: 0, "norm_linear": 1}),
        ({"lora_dropout": 0.25}, WHOLE),
        (
            {"lora_dropout": 0.25, "target_modules": "all-linear"},
            {"gdpa": 2, None: 4, "norm_linear": 1},
        ),
    ],
    ids=["defaults", "dropout", "all_linear"],
)
def test_lora(settings, expected, graphs):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False, **settings))
    report = compare(model, copy.deepcopy(model), torch.compile(model, backend="freenorm"))
    assert counts(report) == {name: count for name, count in expected.items() if count}


def test_the_trainer_takes_a_model_that_was_compiled_in_place(graphs, tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    options = {"max_steps": 2, "use_cpu": True, "bf16": True, "report_to": [], "save_steps": 2}
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.01, **options)
    model = llama()
    twin = copy.deepcopy(model)
    model.compile(backend="freenorm")
    with freenorm.record_fusions() as report:
        found, expected = (
            transformers.Trainer(each, arguments, train_dataset=data).train().training_loss
            for each in (model, twin)
        )
    assert counts(report) == WHOLE
    assert found == pytest.approx(expected, rel=0.01)
    assert list(model.state_dict()) == list(twin.state_dict())


@torch.no_grad()
def test_a_second_compilation_hits_inductors_caches(planner, tmp_path, monkeypatch):
    """The graph has only our calls and views, so Inductor has no C++ to compile."""

    def wiring(m, x, mask, table):
        q = m.a(m.norm(x + m.b(x))).view(3, 5, 2, 8)
        left, right = q.chunk(2, -1)
        q = torch.cat([left * table[0] - right * table[1], right * table[0] + left * table[1]], -1)
        q, k = q.transpose(1, 2), x.view(3, 5, 2, 8).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask).transpose(1, 2)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, inputs, hits = (
        Block(wiring),
        (rows(), torch.rand(5, 5) < 0.7, torch.rand(2, 5, 1, 4)),
        [],
    )
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        assert functions(check(model, *inputs, options=SCALAR_CODE)) == ["linear_norm", "gdpa"]
        hits.append(
            (
                counters["aot_autograd"]["autograd_cache_hit"],
                counters["inductor"]["fxgraph_cache_hit"],
            )
        )
    assert hits == [(0, 0), (1, 1)]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


def test_an_exported_program_is_fused_and_can_be_saved(planner, tmp_path):
    model, sizes = Logits(llama()), ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (TOKENS,), dynamic_shapes=sizes)
    code = program.graph_module.code
    with freenorm.record_fusions() as report:
        fused = freenorm.fuse_exported(program)
    assert counts(report) == WHOLE, report
    assert program.graph_module.code == code
    assert list(fused.state_dict) == list(program.state_dict)
    torch.export.save(fused, tmp_path / "fused.pt2")
    loaded, tokens = torch.export.load(tmp_path / "fused.pt2"), torch.arange(20).view(2, 10)
    assert "freenorm._mlp_norm" in loaded.graph_module.code
    torch.testing.assert_close(loaded.module()(tokens), model(tokens))


def test_an_exported_region_of_autocast_trains(planner):
    model, x = Block(autocast()(residual_block)), rows()
    fused = freenorm.fuse_exported(torch.export.export(model, (x,))).module()
    assert any("freenorm" in each.code for each in fused.modules() if hasattr(each, "code"))
    found, expected = (torch.autograd.grad(it(x).sin().sum(), it.a.weight) for it in (fused, model))
    assert_close_in_norm(found, expected, 0.03)
    with pytest.raises(TypeError, match="program is a Block; expected an ExportedProgram"):
        freenorm.fuse_exported(model)
