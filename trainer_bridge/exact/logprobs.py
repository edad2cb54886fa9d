"""A batch's log-probabilities from a model in exact mode."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainer_bridge.batching import Batch
from trainer_bridge.exact.modules import Head, LogprobRequest
from trainer_bridge.exact.support import language_model, refusal


@dataclass(frozen=True, kw_only=True)
class ExactOutput:
    logprobs: Tensor
    """Float32, laid out like `batch.logprobs`, with autograd."""
    entropy: Tensor | None
    """Likewise, after temperature and before truncation; without autograd."""
    aux_loss: Tensor | None
    """The model's load-balancing loss, under `output_router_logits=True`."""


def exact_logprobs(
    model: nn.Module, batch: Batch, *, entropy: bool = False, **options: Any
) -> ExactOutput:
    """Runs `model`, through any wrapper such as DDP, with `options` as further arguments."""
    inner = language_model(model)
    head = inner.lm_head.forward
    if not isinstance(head, Head):
        raise RuntimeError("the model is not in exact mode: call make_exact first")
    for name, module in inner.named_modules():
        if "base_layer" in module._modules and "forward" not in vars(module):
            raise refusal(f"the adapter on {name}, which was added after make_exact")
    head.request = request = LogprobRequest(batch, entropy)
    try:
        output = model(
            input_ids=batch.input_ids,
            attention_mask=batch.attention_mask,
            position_ids=batch.position_ids,
            return_dict=True,
            **options,
        )
    finally:
        head.request = None
    # DDP and FSDP2 hook the model's output, so gradients must flow through it. They may also
    # cast it, so the values come from the request instead.
    logprobs, entropies = request.results
    return ExactOutput(
        logprobs=logprobs + (output.logits - output.logits.detach()),
        entropy=entropies if entropy else None,
        aux_loss=getattr(output, "aux_loss", None),
    )
