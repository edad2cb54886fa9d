"""The shapes of the GEMMs that a model runs, for tuning."""

from sampler_kernels.formats.base import UNQUANTIZED, ExpertFormat
from sampler_kernels.tiles import Gemm
from sampler_specs.spec import ModelSpec


def layer_gemms(spec: ModelSpec, expert_format: ExpertFormat) -> list[Gemm]:
    hidden = spec.hidden_size
    routed = spec.expert_size, spec.num_experts, spec.top_k, expert_format
    mlps = [routed] if spec.moe_layers else []
    if spec.shared_size:
        mlps.append((spec.shared_size, 1, 1, UNQUANTIZED))
    if len(spec.moe_layers) < spec.layers:
        mlps.append((spec.dense_size, 1, 1, UNQUANTIZED))
    gemms = [Gemm(*shape) for shape in spec.attention_shapes]
    if spec.delta:
        gemms += Gemm(spec.delta.shape.projected, hidden), Gemm(hidden, spec.delta.shape.values)
    for inner, experts, top_k, stored_as in mlps:
        gemms.append(Gemm(inner, hidden, True, experts, top_k, stored_as))
        gemms.append(Gemm(hidden, inner, False, experts, top_k, stored_as))
    return list(dict.fromkeys(gemms))


def head_gemm(spec: ModelSpec) -> Gemm:
    return Gemm(spec.vocab_size, spec.hidden_size)
