"""Which implementation of each operation runs, and whether the whole is bit-exact.

A package adds a back end with an entry point in the group `moe_sampler.moe_backends` or
`moe_sampler.attention_backends`. It names a function (device, dtype) -> MoeBackend or
AttentionBackend, which raises UnsupportedError where it cannot run.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from subprocess import CalledProcessError
from typing import TypeVar

import torch
from torch import Tensor

from sampler_kernels import attention_ref, experts_ref
from sampler_kernels.lora_operands import Lora, LoraTiles, neutral_addend
from sampler_kernels.operands import (
    DraftBatch,
    Drawn,
    Draws,
    Guesses,
    History,
    Ints,
    Mix,
    Routing,
    Spans,
    StepRows,
    TopTokens,
)


class UnsupportedError(Exception):
    """A back end cannot run on this device or dtype."""


@dataclass(frozen=True, kw_only=True)
class MoeBackend:
    experts: Callable[..., Mix]
    """(x, routing, gate_up, down), and then `ExpertExtras` if the model has any."""
    exact: bool = False
    """A token's result does not depend on its batch."""
    capturable: bool = False
    """It never waits for the host, so a CUDA graph can hold it."""
    extras: bool = False
    """It takes that last argument. Otherwise it is refused for the models that need one."""
    adapters: bool = False
    """It takes `adapters=ExpertAdapters(...)`. Otherwise `--adapter-experts` is refused."""


@dataclass(frozen=True, kw_only=True)
class AttentionBackend:
    plan: Callable[[Spans, int, int, torch.dtype], Ints]
    """(spans, heads, KV heads, dtype), once a step; becomes `batch.work`."""
    attention: Callable[..., Tensor]
    """(queries, k_cache, v_cache, batch, scale), and then `AttentionExtras` if there are any."""
    exact: bool = False
    capturable: bool = False
    extras: bool = False
    skips_unseen_pages: bool = False
    """It never reads a page that is outside the window or chunk of every row of a span.

    Such pages are then freed, and are -1 in `spans.pages`. Layers of different kinds get different
    spans, so `plan` is called several times a step.
    """
    drafts: bool = False
    """It heeds `Spans.drafting`. Otherwise `--draft-tokens N` is refused, and `auto` is 0."""
    latent_plan: Callable[[Spans, int, int, torch.dtype], Ints] | None = None
    """`plan` for latent attention, whose values are the first dimensions of its one head of keys.
    Without it, the back end is refused for such models."""


@dataclass(frozen=True, kw_only=True)
class Kernels:
    moe_name: str
    attention_name: str
    triton: bool
    """Whether the operations below are Triton's."""
    moe: MoeBackend
    attention: AttentionBackend
    linear: Callable[..., Tensor]
    group_by_adapter: Callable[..., LoraTiles]
    add_lora: Callable[[Tensor, Tensor, Lora, LoraTiles], None]
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    rope_and_store: Callable[..., Tensor]
    absorb_and_store: Callable[..., Tensor]
    expand_values: Callable[..., Tensor]
    delta_rule: Callable[..., Tensor]
    route: Callable[..., Routing]
    combine: Callable[..., Tensor]
    sample: Callable[[Tensor, Draws, bool], Drawn]
    top_logprobs: Callable[[Tensor, Draws, bool, int], TopTokens]
    catch_up: Callable[[DraftBatch, Tensor], None]
    suffix_match: Callable[[DraftBatch, History, int], Guesses]
    place: Callable[[DraftBatch, Guesses, StepRows], None]
    verify: Callable[[DraftBatch, Guesses, Tensor], None]

    @property
    def exact(self) -> bool:
        return self.triton and self.moe.exact and self.attention.exact

    @property
    def capturable(self) -> bool:
        return self.triton and self.moe.capturable and self.attention.capturable

    def overlapped(self) -> AbstractContextManager[None]:
        """Inside, Triton's kernels start early, so none may write weights or step inputs."""
        if not self.triton:
            return nullcontext()
        from sampler_kernels.launch import overlapped

        return overlapped()

    def adapted_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora, tiles: LoraTiles,
        *, gated: bool = False,
    ) -> Tensor:  # fmt: skip
        """`linear` with the rows' LoRA terms. A row that has none keeps the bits of `linear`."""
        x = x.contiguous()
        if not gated:
            out = self.linear(x, weight, bias)
            self.add_lora(out, x, lora, tiles)
            return out
        addend = neutral_addend(x, len(x), len(weight))
        self.add_lora(addend, x, lora, tiles)
        return self.linear(x, weight, bias, gated=True, addend=addend)

    def add_head_lora(self, out: Tensor, x: Tensor, lora: Lora, tiles: LoraTiles) -> None:
        """`add_lora` on the first dimensions of each head. `out` is [T, heads, size]."""
        rows = len(out) * out.shape[1]
        inputs = x.reshape(rows, -1)[:, : lora.a.shape[-1]]
        self.add_lora(out.view(rows, -1)[:, : sum(lora.sizes)], inputs, lora, tiles)


def select_kernels(
    device: torch.device,
    dtype: torch.dtype,
    moe: str = "auto",
    attention: str = "auto",
    *,
    expert_extras: bool = False,
    attention_extras: bool = False,
    latent: bool = False,
) -> Kernels:
    """`auto` is Triton on a GPU and torch on a CPU; it never falls back from one to the other."""
    default = "triton" if device.type == "cuda" else "torch"
    moe, attention = (default if name == "auto" else name for name in (moe, attention))
    moe_backend = _load("moe", moe, _MOE, device, dtype, expert_extras)
    attention_backend = _load("attention", attention, _ATTENTION, device, dtype, attention_extras)
    if latent:
        if not attention_backend.latent_plan:
            raise UnsupportedError(f"--attention-backend {attention} lacks latent attention")
        attention_backend = replace(attention_backend, plan=attention_backend.latent_plan)
    triton = "triton" in (moe, attention) or (default == "triton" and {moe, attention} != {"torch"})
    if triton:
        _require_triton(device)
    operations = {
        function: getattr(
            import_module(f"sampler_kernels.{file}{'' if triton else '_ref'}"), function
        )
        for function, file in _OPERATIONS.items()
    }
    return Kernels(
        moe_name=moe, attention_name=attention, triton=triton,
        moe=moe_backend, attention=attention_backend, **operations,
    )  # fmt: skip


Backend = TypeVar("Backend", MoeBackend, AttentionBackend)


def _load(
    kind: str,
    name: str,
    built_in: Mapping[str, Callable[[torch.device, torch.dtype], Backend]],
    device: torch.device,
    dtype: torch.dtype,
    extras: bool,
) -> Backend:
    found = entry_points(group=f"moe_sampler.{kind}_backends")
    plugins: dict[str, EntryPoint] = {plugin.name: plugin for plugin in found}

    def build(name: str) -> Backend:
        if name not in built_in and name not in plugins:
            raise UnsupportedError("there is no such back end")
        try:
            backend: Backend = (built_in.get(name) or plugins[name].load())(device, dtype)
        except ImportError as error:
            raise UnsupportedError(str(error)) from error
        if extras and not backend.extras:
            raise UnsupportedError(f"this model needs {_EXTRAS[kind]}, which it lacks")
        return backend

    def runs(name: str) -> bool:
        try:
            build(name)
        except UnsupportedError:
            return False
        return True

    try:
        return build(name)
    except UnsupportedError as error:
        usable = ", ".join(other for other in [*built_in, *sorted(plugins)] if runs(other))
        raise UnsupportedError(
            f"--{kind}-backend {name} cannot run on {device.type} in {dtype}: {error}. "
            f"These can: {usable}"
        ) from error


def _require_triton(device: torch.device) -> None:
    if find_spec("triton") is None:
        raise UnsupportedError("Triton is not installed")
    from sampler_kernels.launch import interpreted, load_driver

    if device.type != "cuda" and not interpreted():
        raise UnsupportedError("it needs a GPU")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedError("it needs compute capability 8.0 or later")
    try:
        load_driver()
    except (RuntimeError, AssertionError, OSError, CalledProcessError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(
            "Triton cannot build its driver module, which takes a C compiler, Python's headers "
            f"and libcuda: {cause}"
        ) from error


def _triton_moe(device: torch.device, dtype: torch.dtype) -> MoeBackend:
    _require_triton(device)
    from sampler_kernels.experts import experts

    return MoeBackend(experts=experts, exact=True, capturable=True, extras=True, adapters=True)


def _grouped_mm_moe(device: torch.device, dtype: torch.dtype) -> MoeBackend:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        raise UnsupportedError("it needs a Hopper or Blackwell data-centre GPU")
    if dtype != torch.bfloat16:
        raise UnsupportedError("it needs bfloat16")
    return MoeBackend(experts=experts_ref.grouped_mm_experts, capturable=True)


def _triton_attention(device: torch.device, dtype: torch.dtype) -> AttentionBackend:
    _require_triton(device)
    from sampler_kernels.attention import attention, plan

    return AttentionBackend(
        plan=plan, attention=attention, exact=True, capturable=True, extras=True,
        skips_unseen_pages=True, drafts=True, latent_plan=partial(plan, latent=True),
    )  # fmt: skip


def _torch_moe(device: torch.device, dtype: torch.dtype) -> MoeBackend:
    return MoeBackend(experts=experts_ref.experts, extras=True, adapters=True)


def _torch_attention(device: torch.device, dtype: torch.dtype) -> AttentionBackend:
    return AttentionBackend(
        plan=attention_ref.plan,
        attention=attention_ref.attention,
        extras=True,
        skips_unseen_pages=True,
        drafts=True,
        latent_plan=attention_ref.plan,
    )


_MOE = {"triton": _triton_moe, "grouped-mm": _grouped_mm_moe, "torch": _torch_moe}
_ATTENTION = {"triton": _triton_attention, "torch": _torch_attention}
_EXTRAS = {
    "moe": "quantized experts, biases, a clamped activation or scaled inputs",
    "attention": "windows, chunks or sinks",
}
_OPERATIONS = {
    "linear": "linear",
    "group_by_adapter": "lora",
    "add_lora": "lora",
    "add_norm": "norm",
    "rope_and_store": "rope",
    "absorb_and_store": "latent",
    "expand_values": "latent",
    "delta_rule": "delta",
    "route": "router",
    "combine": "combine",
    "sample": "sampling",
    "top_logprobs": "top_logprobs",
    "catch_up": "drafts",
    "suffix_match": "suffix_match",
    "place": "drafts",
    "verify": "drafts",
}
