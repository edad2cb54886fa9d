"""`--moe-backend deepgemm`: DeepGEMM's grouped GEMMs, registered as any plug-in is."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.backends import MoeBackend, UnsupportedError
from sampler_kernels.experts_ref import sort_pairs
from sampler_kernels.linear_ref import swiglu
from sampler_kernels.operands import Mix, Routing

_DEPTH_STEP = 64


def backend(device: torch.device, dtype: torch.dtype) -> MoeBackend:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        raise UnsupportedError("it needs a Hopper GPU")
    if dtype != torch.bfloat16:
        raise UnsupportedError("it needs bfloat16")
    try:
        import deep_gemm
    except (ImportError, AssertionError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            f"it needs nvcc, and a build of sgl-deep-gemm for torch {torch.__version__}: {error!r}"
        ) from error
    return MoeBackend(experts=partial(experts, deep_gemm), capturable=True)


def experts(library: Any, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Mix:
    """DeepGEMM wants each expert's rows to begin at a multiple of its tile's height."""
    count, hidden, inner_size = down.shape
    if hidden % _DEPTH_STEP or inner_size % _DEPTH_STEP:
        raise UnsupportedError(
            f"--moe-backend deepgemm needs sizes that are multiples of {_DEPTH_STEP}, but this "
            f"model's experts have {hidden} and {inner_size}"
        )
    height = library.get_mk_alignment_for_contiguous_layout()
    order, ends = sort_pairs(routing, count)
    pairs = len(order)
    gaps = -ends.diff(prepend=ends.new_zeros(1)) % height
    # Unrouted pairs come after the last expert's, as if they had an expert of their own.
    shifts = functional.pad(gaps.cumsum(0, dtype=torch.int32), (1, 0))
    ranks = torch.arange(pairs, device=x.device)
    places = torch.empty_like(order).index_copy_(0, order, ranks).view_as(routing.experts)
    places += shifts[routing.experts.long()]
    spread_ends = ends + shifts[:-1]
    rows = height * (pairs // height + 1 + min(count, pairs))

    def grouped(inputs: Tensor, weight: Tensor) -> Tensor:
        spread, out = x.new_empty((rows, weight.shape[2])), x.new_empty((rows, weight.shape[1]))
        spread[places] = inputs
        library.m_grouped_bf16_gemm_nt_contiguous(
            spread, weight, out, spread_ends, use_psum_layout=True
        )
        return out[places]

    inner = swiglu(grouped(x[:, None], gate_up))
    return Mix(grouped(inner, down), routing.gates)
