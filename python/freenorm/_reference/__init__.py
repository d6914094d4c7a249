"""Every operator as PyTorch operators: in fp32 or better, with each result rounded once."""
