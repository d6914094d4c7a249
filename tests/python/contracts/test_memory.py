"""The most memory that a call takes at once, as a multiple of its input's size."""

import torch

from freenorm._bench.memory import peak_bytes
from support.attention import AFFINE, LONG_KEYS, ORDERED, TRANSPORTS, UNFUSED, deterministic
from support.calls import run
from support.cases import each_case, each_of, grid, on
from support.gradients import forward


def assert_peaks_below(case, call, *, inference, training, backward, workspace=0):
    """The bound on the backward pass is raised by `workspace` bytes."""
    x = call[case.operation.input]
    with case.path.forced(), deterministic(case.path.is_deterministic):
        assert peak_bytes(lambda: run(call)) < inference * x.nbytes
        assert peak_bytes(lambda: forward(run, call)) < training * x.nbytes
        backward_pass = forward(run, call)
        assert peak_bytes(lambda: backward_pass([x])) < backward * x.nbytes + workspace


@each_of(
    grid(
        on("flash_norm_attention", TRANSPORTS, lengths=(20000,) * 4, heads=4, affine=AFFINE),
        layout=["packed", "projection", "heads_first"],
    )
)
def test_with_short_keys_neither_pass_has_a_temporary_like_q(case, layout):
    call = case.make(dense=(4, 20000) if layout == "heads_first" else None)
    if layout == "projection":
        call["q"] = torch.stack([call["q"]] * 2, 1)[:, 1]
    if layout == "heads_first":
        call["q"] = call["q"].transpose(1, 2).contiguous().transpose(1, 2)
    # Beside q's gradient, each SM has room for the parts of its two split sequences.
    workspace = torch.cuda.get_device_properties().multi_processor_count * 2 * 2 * 128 * 128 * 4
    assert_peaks_below(
        case, call, inference=1.25, training=2.25, backward=1.25, workspace=workspace
    )


@each_case(on("flash_norm_attention_long_keys", [LONG_KEYS, ORDERED], heads=4, affine=AFFINE))
def test_with_long_keys_memory_is_linear_in_the_lengths(case):
    """The scores alone would be 128 times as large as q."""
    call = case.make(dense=(1, 16384), keys=16384, activation="softmax", causal=True)
    assert_peaks_below(case, call, inference=1.5, training=3.5, backward=3 + 7)


@each_case(on("flash_norm_attention", [UNFUSED]))
def test_pytorchs_operators_do_not_pad_to_the_longest_sequence(case):
    call = case.make(lengths=(100000,) + (1,) * 200)
    assert peak_bytes(lambda: case.path.run(call)) < 64 * call["q"].nbytes
