"""Expert-parallel ranks on torch.distributed: how they start, talk, fail and share the experts."""
