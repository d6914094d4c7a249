"""The private PyTorch operators, and the library that has their CUDA kernels."""
