"""The private PyTorch operators, and the library that has their CUDA kernels."""

from freenorm._ops import dropout  # noqa: F401  (The references call its operator by name.)
