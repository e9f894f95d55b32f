"""Speed beside PyTorch's kernels. These need a GPU and the `bench` extra."""
