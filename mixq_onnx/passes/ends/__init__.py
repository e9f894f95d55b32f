"""The passes that put our kernels at a model's two ends: its lookups, its last norm and its pooling."""
