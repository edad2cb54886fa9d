"""One rank: a step's inputs, its CUDA graphs and the KV cache's tensors."""
