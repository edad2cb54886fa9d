"""What a trainer's wrappers, or a multimodal model, add to the names of a model's tensors."""

# What torch.compile, activation checkpointing and FSDP put into names, at any depth.
_INFIXES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
MULTIMODAL = "model.language_model."


def without_infixes(name: str) -> str:
    if _INFIXES.isdisjoint(parts := name.split(".")):
        return name
    return ".".join(part for part in parts if part not in _INFIXES)


def plain_name(name: str) -> str:
    """The name that the tensor has in the causal language model inside the wrappers."""
    plain = without_infixes(name)
    while plain.startswith(("module.", "base_model.model.")):  # DDP's and PEFT's.
        plain = plain.removeprefix("module.").removeprefix("base_model.model.")
    if plain.startswith(MULTIMODAL):
        plain = "model." + plain.removeprefix(MULTIMODAL)
    return plain
