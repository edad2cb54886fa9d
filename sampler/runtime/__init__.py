"""Runs step plans on a device: inputs, the KV cache, CUDA graphs and weight updates."""
