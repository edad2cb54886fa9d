"""The ways in which model families vary an operation. The defaults are the commonest."""

from typing import NamedTuple

from torch import Tensor


class Gating(NamedTuple):
    """How a router's logits choose experts and weigh them.

    A router's bias is added to the logits under a softmax. Under a sigmoid it is added to the
    scores that choose, and leaves the gates alone.
    """

    sigmoid: bool = False
    renormalize: bool = True
    """Whether the chosen experts' gates sum to 1, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen from this many groups, ranked by the sum of their two best scores."""


class Rotation(NamedTuple):
    """Position encoding of queries and keys. RoPE rotates as many pairs as its table has."""

    rotate: bool = True
    interleaved: bool = False
    """Neighbours form the pairs, instead of the two halves."""
    norm_after: bool = False
    temperature: tuple[int, float] | None = None
    """(period, gain): queries grow by 1 + gain * log(1 + (position + 1) // period)."""


class DeltaShape(NamedTuple):
    """A gated DeltaNet layer. Its projection is queries, keys, values, b, a and the gate z."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Of the short convolution."""

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Queries, keys and values: what is convolved."""
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def kept(self) -> int:
        """All but z: what later tokens need of a row."""
        return self.channels + 2 * self.value_heads

    @property
    def projected(self) -> int:
        return self.kept + self.values


class LatentShape(NamedTuple):
    """Multi-head latent attention. All heads share a token's entry: its latent and rotary key."""

    rank: int
    """Of the latent."""
    plain: int
    rotary: int
    """The two parts of a head's query and key."""
    value: int
    interleaved: bool

    @property
    def entry(self) -> int:
        return self.rank + self.rotary

    def split(self, up: Tensor) -> tuple[Tensor, ...]:
        """kv_b_proj's weight as [heads, plain, rank] and [heads, value, rank]."""
        return up.view(-1, self.plain + self.value, up.shape[1]).tensor_split([self.plain], 1)
