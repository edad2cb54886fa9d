"""The KV cache's tensors on one rank. `KVCacheManager` decides what each page holds."""

from collections.abc import Iterable, Sequence
from math import prod

import torch
from torch import Tensor

from sampler.cache.kinds import FullCache, RecurrentCache, group_layers
from sampler.model.decoder import Decoder, LayerCache
from sampler_kernels.delta_plan import CHUNK, StateBatch, StateForm
from sampler_kernels.operands import PAGE, AttentionBatch


class KVCache:
    def __init__(self, decoder: Decoder, drafts: int, sequences: int) -> None:
        self._sequences = sequences
        self._spec, self._like = (spec := decoder.spec), decoder.weights.norm
        self._attending = [i for i in range(spec.layers) if i not in spec.delta_layers]
        self.layout = group_layers([*map(decoder.cache_kind, self._attending)] or [FullCache()])
        groups = len(self.layout.groups)
        page_size = self.layout.group_size * spec.kv_heads * PAGE * prod(spec.cache_entry)
        self.token_bytes = groups * page_size * self._like.itemsize // PAGE
        """For one token in every layer."""
        self.form = StateForm(spec.delta.shape, self._like.itemsize, drafts) if spec.delta else None
        self.recurrent = None
        self.state_tokens = self.reserved_tokens = 0
        """In tokens of KV: a sequence's state, and what the pool has beyond its nominal size."""
        if self.form:
            pages = -(-len(spec.delta_layers) * self.form.layer_size // page_size)
            self.recurrent = RecurrentCache(pages, CHUNK)
            self.state_tokens, self.reserved_tokens = pages * PAGE, self.recurrent.reserve * PAGE
        self.resize(PAGE)
        self.max_tokens = 2**30 // (groups * self._spec.kv_heads)
        """Beyond this, the attention kernel's indices overflow."""

    @property
    def num_pages(self) -> int:
        return self._pages.shape[2]

    @property
    def num_tokens(self) -> int:
        return self.num_pages // len(self.layout.groups) * PAGE - self.reserved_tokens

    @property
    def memory(self) -> Tensor:
        """As bytes, for a weight update to borrow while the engine is suspended."""
        return self._pages.view(-1).view(torch.uint8)

    def resize(self, tokens: int) -> None:
        """Drops all contents."""
        spec, tokens = self._spec, tokens and tokens + self.reserved_tokens
        pages = tokens // PAGE * len(self.layout.groups)
        vectors, size = spec.cache_entry
        shape = self.layout.group_size, vectors, pages, spec.kv_heads, PAGE, size
        self._pages: Tensor = self._like.new_empty(shape)
        value_size = spec.latent.shape.rank if spec.latent else size
        self._views = [(layer[0], layer[-1, ..., :value_size]) for layer in self._pages]

    def layers(
        self, slots: Sequence[Tensor], batches: Sequence[AttentionBatch], state_work: Tensor
    ) -> list[LayerCache | StateBatch]:
        """Each layer's cache, given a step's slots and attention batch for each group."""
        caches: dict[int, LayerCache | StateBatch] = {
            layer: LayerCache(*self._views[index], slots[group], batches[group])
            for layer, (group, index) in zip(self._attending, self.layout.places, strict=False)
        }
        if self.form and self.recurrent:
            # Each sequence writes a state of its own, so the pool bounds their scratch memory too.
            most = min(self._sequences, 1 + self.num_pages // self.recurrent.pages)
            pool = self._pages.flatten(3).flatten(0, 1)
            states = StateBatch(self.form, pool, batches[0].positions, slots[0], state_work, most)
            caches |= dict.fromkeys(self._spec.delta_layers, states)
        return [caches[layer] for layer in range(self._spec.layers)]

    def copy_pages(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            self._pages[:, :, target] = self._pages[:, :, source]
