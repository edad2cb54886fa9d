"""What a model computes, read from its config. The sampler and the exact trainer both obey it."""
