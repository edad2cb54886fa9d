"""PEFT's LoRA factors in the kernels' layout. The sampler and the exact trainer share this."""

from torch import Tensor

from sampler_kernels.experts_ref import gates_first
from sampler_kernels.lora_operands import Factors
from sampler_kernels.variants import LatentShape
from sampler_specs.spec import ModelSpec


def linear_factors(lora_a: Tensor, lora_b: Tensor, scale: float) -> Factors:
    """From [rank, inputs] and [outputs, rank]."""
    return Factors(lora_a[None], lora_b.T[None], scale)


def expert_factors(spec: ModelSpec, lora_a: Tensor, lora_b: Tensor, scale: float) -> Factors:
    """From [experts * rank, inputs] and [outputs, rank * experts]."""
    a = lora_a.unflatten(0, (spec.num_experts, -1))
    b = lora_b.unflatten(1, (-1, spec.num_experts)).permute(2, 1, 0)
    return Factors(b, a, scale) if spec.swapped_expert_lora else Factors(a, b, scale)


def with_gates_first(spec: ModelSpec, gate_up: Factors) -> Factors:
    """Puts the outputs of the experts' first GEMM in the kernels' order."""
    return gate_up._replace(b=gates_first(gate_up.b.mT, spec.interleaved_experts).mT)


def absorbed_factors(shape: LatentShape, up: Factors) -> tuple[Factors, Factors]:
    """kv_b_proj's factors as latent attention applies them, with heads in place of experts.

    The first takes a head's query to the latent space, and the second its output back from there.
    """
    keys, values = (part.mT for part in shape.split(up.b[0].T))
    shared = up.a.expand(len(keys), -1, -1)
    return Factors(keys, shared, up.scale), Factors(shared, values, up.scale)
