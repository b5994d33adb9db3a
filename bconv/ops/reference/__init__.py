"""Each operation in plain PyTorch, with its checks: what the kernels must agree with."""
