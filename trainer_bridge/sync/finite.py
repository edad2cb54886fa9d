"""Looks for NaN and infinity in a whole source before its first byte is sent.

The sampler checks each chunk that is not vouched for, but an update in place has overwritten the
old weights by the time a later chunk is refused.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sampler_protos.errors import invalid
from sampler_protos.transfer import chunks
from sampler_protos.v1 import weights_pb2 as pb


def start_finite_check(
    tensors: Sequence[Tensor], manifest: Sequence[pb.TensorInfo]
) -> Callable[[], None]:
    """On a GPU it only queues the work. The function that it returns waits, and may raise."""
    groups: dict[tuple[object, object, str], dict[str, Tensor]] = defaultdict(dict)
    for tensor, info in zip(tensors, manifest, strict=True):
        if tensor.numel():
            groups[tensor.device, tensor.dtype, info.dtype][info.name] = tensor
    # Cast as the tensors will be, since that can overflow.
    results = [
        (list(group), _largest_magnitudes(list(group.values())).to(chunks.DTYPES[dtype]))
        for (_, _, dtype), group in groups.items()
    ]

    def finish() -> None:
        for names, largest in results:
            for name, finite in zip(names, largest.cpu().isfinite().tolist(), strict=True):
                if not finite:
                    raise invalid(chunks.not_finite(name, largest.dtype))

    return finish


def _largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:  # A few launches for all. On a CPU it is twenty times slower.
        return torch.stack(torch._foreach_norm(tensors, torch.inf))
    return torch.stack([torch.stack(tensor.aminmax()).abs().amax() for tensor in tensors])
