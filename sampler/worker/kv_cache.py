"""The KV cache's tensors on one rank. `KVCacheManager` decides what each page holds."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sampler.cache.kinds import group_layers
from sampler.model.decoder import Decoder, LayerCache
from sampler_kernels.operands import PAGE, AttentionBatch


class KVCache:
    def __init__(self, decoder: Decoder) -> None:
        self._spec, self._like = decoder.spec, decoder.weights.norm
        self.layout = group_layers([decoder.cache_kind(i) for i in range(self._spec.layers)])
        groups = len(self.layout.groups)
        self.resize(PAGE)
        self.token_bytes = self._pages.nbytes // PAGE
        """For one token in every layer."""
        self.max_tokens = 2**30 // (groups * self._spec.kv_heads)
        """Beyond this, the attention kernel's indices overflow."""

    @property
    def num_pages(self) -> int:
        return self._pages.shape[2]

    @property
    def num_tokens(self) -> int:
        return self.num_pages // len(self.layout.groups) * PAGE

    @property
    def memory(self) -> Tensor:
        """As bytes, for a weight update to borrow while the engine is suspended."""
        return self._pages.view(-1).view(torch.uint8)

    def resize(self, tokens: int) -> None:
        """Drops all contents."""
        spec, pages = self._spec, tokens // PAGE * len(self.layout.groups)
        shape = self.layout.group_size, 2, pages, spec.kv_heads, PAGE, spec.head_dim
        self._pages: Tensor = self._like.new_empty(shape)
        self._views = [(keys, values) for keys, values in self._pages]

    def layers(
        self, slots: Sequence[Tensor], batches: Sequence[AttentionBatch]
    ) -> list[LayerCache]:
        """Each layer's cache, given a step's slots and attention batch for each group."""
        return [
            LayerCache(*self._views[index], slots[group], batches[group])
            for group, index in self.layout.places
        ]

    def copy_pages(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            self._pages[:, :, target] = self._pages[:, :, source]
