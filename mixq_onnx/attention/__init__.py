"""Finding attention in a graph, reducing it to one neutral form, and lowering that to MixQ attention nodes."""
