"""Which probs attention's dropout keeps, as include/freenorm/attention.h defines it."""

import torch
from torch import Tensor

from freenorm._calls.dropout import Dropout, philox
from freenorm._ops.operator import PythonOperator

_WORD = 0xFFFFFFFF


def _is_kept(head: Tensor, query: Tensor, token: Tensor, key: Tensor, dropout: Dropout) -> Tensor:
    """The arguments broadcast. A position is an index less the length of its sequence."""
    assert dropout.seed is not None
    words = philox([head, query & ~8 & _WORD, token, key & ~9 & _WORD], dropout.seed)
    is_lower, is_left = query & 8 == 0, key & 8 == 0
    word = words[0].where(is_lower, words[1]).where(is_left, words[2].where(is_lower, words[3]))
    return (word >> 16 * (key & 1) & 0xFFFF >= dropout.threshold()).contiguous()


def _shape(head: Tensor, query: Tensor, token: Tensor, key: Tensor, _: Dropout) -> Tensor:
    return head.new_empty((head + query + token + key).shape, dtype=torch.bool)


# An operator keeps the generator's hundred steps out of a traced graph.
is_kept = PythonOperator("attention_is_kept", _is_kept, _shape)
