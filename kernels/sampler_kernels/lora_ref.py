"""LoRA terms for rows with different adapters, in torch."""

import torch
from torch import Tensor

from sampler_kernels.lora_operands import Lora, LoraTiles
from sampler_kernels.operands import Routing


def group_by_adapter(adapters: Tensor, slots: int, routing: Routing | None = None) -> LoraTiles:
    groups = adapters
    if routing:
        both = routing.experts * slots + adapters[:, None]
        groups = torch.where((routing.experts < 0) | (adapters[:, None] < 0), -1, both).flatten()
    rows = torch.arange(len(groups), dtype=torch.int32, device=groups.device)
    return LoraTiles(groups, rows[:, None])


def add_lora(out: Tensor, x: Tensor, lora: Lora, tiles: LoraTiles) -> None:
    fan_out, slots = len(out) // len(x), len(lora.ranks)
    for group in tiles.groups[tiles.groups >= 0].unique().tolist():
        rows = tiles.rows[tiles.groups == group].flatten().long()
        (expert, slot), inputs = divmod(group, slots), x[rows // fan_out].float()
        for part, rank in enumerate(lora.ranks[slot].tolist()):
            if rank:
                cols = lora.columns(part)
                a, b = lora.a[expert, slot, part, :rank], lora.b[expert, slot, :rank, cols]
                term = (inputs @ a.float().T).to(x.dtype).float() @ b.float()
                out[rows, cols] = (out[rows, cols] + term * lora.scales[slot, part]).to(out.dtype)
