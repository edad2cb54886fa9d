"""Reads quantized releases as floating-point tensors, one at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sampler.errors import WeightError
from sampler.model.weight_files import LazyTensor
from sampler_specs.reading import require
from sampler_specs.spec import UnsupportedSettingError

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float. The fourth bit is its sign."""
_MX_BLOCK = 32


@dataclass(frozen=True)
class Scheme:
    method: str
    block: Sequence[int] | None = None
    """The outputs and inputs that share an FP8 scale."""


def read_scheme(settings: Any) -> Scheme | None:
    """From a config's `quantization_config`."""
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise UnsupportedSettingError("quantization_config", settings)
    method = settings.get("quant_method")
    require("quantization_config.quant_method", method, ["fp8", "mxfp4"])
    if method == "mxfp4":
        return Scheme("mxfp4")
    require("quantization_config.expert_dtype", settings.get("expert_dtype"), [None, "fp8"])
    match block := settings.get("weight_block_size", [128, 128]):
        case [int(), int()] | None if min(block or [1]) > 0:
            return Scheme("fp8", block)
    raise UnsupportedSettingError("quantization_config.weight_block_size", block)


def dequantized(
    tensors: Mapping[str, Tensor], scheme: Scheme | None, dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """Each weight with its scales applied. One that has none keeps its own dtype."""
    method, block = (scheme.method, scheme.block) if scheme else (None, None)
    weights: dict[str, LazyTensor] = {}
    scales: set[str] = set()
    for name, tensor in tensors.items():
        stem = name.removesuffix("_blocks")
        if method == "fp8" and (partner := f"{name}_scale_inv") in tensors:
            weights[name] = _block_fp8(name, tensor, tensors[partner], block, dtype)
            # Activations are not quantized, so their static scales are of no use.
            scales |= {partner, f"{name.removesuffix('weight')}activation_scale"}
            scales.add(f"{name}_activation_scale")
        elif method == "mxfp4" and stem != name and (partner := f"{stem}_scales") in tensors:
            if stem in tensors:
                raise WeightError(f"{stem} and {name} set the same weights")
            weights[stem] = _mxfp4(name, tensor, tensors[partner], dtype)
            scales.add(partner)
        else:
            weights[name] = LazyTensor(tensor.shape, partial(_unquantized, name, tensor, method))
    return {name: weight for name, weight in weights.items() if name not in scales}


def _unquantized(name: str, tensor: Tensor, method: str | None) -> Tensor:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        lack = f"it has no {method} scales" if method else "there is no quantization_config"
        raise WeightError(f"{name} is quantized to {tensor.dtype}, but {lack}")
    return tensor


def _block_fp8(
    name: str, values: Tensor, scales: Tensor, block: Sequence[int] | None, dtype: torch.dtype
) -> LazyTensor:
    """`values` is a matrix or a stack of them, and `scales` has a factor for each block."""
    if not values.is_floating_point() or values.dim() < 2:
        raise WeightError(f"{name} has FP8 scales, but is {values.dtype} {list(values.shape)}")
    *stack, outputs, inputs = values.shape
    matrices = values.reshape(-1, outputs, inputs)
    if block is None or scales.numel() == len(matrices):
        block, scales = (outputs, inputs), scales.reshape(-1, 1, 1).squeeze(() if stack else 0)
    # The last block of a row or column may be partial.
    grid = [*stack, -(-outputs // block[0]), -(-inputs // block[1])]
    if list(scales.shape) != grid:
        raise WeightError(
            f"{name}_scale_inv is {list(scales.shape)}, but blocks of {list(block)} need {grid}"
        )

    def load() -> Tensor:
        result = torch.empty(matrices.shape, dtype=dtype)
        factors = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        for index, per_block in enumerate(factors.reshape(-1, *grid[-2:])):
            per_weight = per_block.repeat_interleave(block[1], 1).repeat_interleave(block[0], 0)
            result[index] = matrices[index].float() * per_weight[:outputs, :inputs]
        return result.view(values.shape)

    return LazyTensor(values.shape, load)


def _mxfp4(name: str, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> LazyTensor:
    """From bytes [experts, outputs, blocks, 16] to gpt-oss's [experts, inputs, outputs]."""
    are_bytes = blocks.dtype == scales.dtype == torch.uint8
    if not are_bytes or scales.dim() != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
        raise WeightError(
            f"{name} is not MXFP4: it is {blocks.dtype} {list(blocks.shape)}, "
            f"with scales of {scales.dtype} {list(scales.shape)}"
        )
    experts, outputs, count = scales.shape
    shape = experts, count * _MX_BLOCK, outputs

    def load() -> Tensor:
        magnitudes = torch.tensor(_E2M1)
        nibbles = torch.cat([magnitudes, -magnitudes])
        pairs = torch.cartesian_prod(nibbles, nibbles).flip(1)  # By byte, its low half first.
        factors = _powers_of_two(torch.arange(256).byte())
        # The two weights for each scale and byte, read as one integer: a flat gather is fastest.
        table = (factors[:, None, None] * pairs).to(dtype).flatten()
        table = table.view(torch.int32 if dtype.itemsize == 2 else torch.int64)
        result = torch.empty(shape, dtype=dtype)
        for expert in range(experts):
            keys = (scales[expert, ..., None].int() << 8) + blocks[expert]
            result[expert] = table.index_select(0, keys.flatten()).view(dtype).view(outputs, -1).T
        return result

    return LazyTensor(shape, load)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """float32, from bytes that hold E8M0."""
    return exponents.view(torch.float8_e8m0fnu).float()
