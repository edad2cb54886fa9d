"""One decoder, built from a spec, and the map from checkpoint tensors to its weights."""
