"""The two operators of the attention kernels."""

from freenorm._attention import estimates, reference
from freenorm._ops.operator import NativeOperator

# Tracing the references would guard on the size of their chunks, which the kernels do not have.
attention = NativeOperator(
    reference.attention,
    flops=estimates.forward_flops,
    shapes=estimates.forward_shapes,
    has_planner=True,
)
attention_backward = NativeOperator(
    reference.attention_backward, flops=estimates.backward_flops, shapes=estimates.backward_shapes
)
