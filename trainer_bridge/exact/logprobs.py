"""A batch's log-probabilities from a model in exact mode."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainer_bridge.batching import Batch
from trainer_bridge.exact.modules import Head
from trainer_bridge.exact.support import language_model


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
    scores: list[Tensor] = []

    def restore(module: nn.Module, inputs: object, output: Any) -> None:
        # Granite scales what it takes for logits. DDP and FSDP2 must find the result in the output.
        output.logits = scores.pop()

    with ExitStack() as undo:
        undo.enter_context(
            inner.lm_head.register_forward_hook(lambda *call: scores.append(call[2]))
        )
        undo.enter_context(inner.register_forward_hook(restore, prepend=True))
        undo.callback(setattr, head, "request", None)
        head.request = batch, entropy
        output = model(
            input_ids=batch.input_ids,
            attention_mask=batch.attention_mask,
            position_ids=batch.position_ids,
            return_dict=True,
            **options,
        )
    return ExactOutput(
        logprobs=output.logits[0],
        entropy=output.logits[1].detach() if entropy else None,
        aux_loss=getattr(output, "aux_loss", None),
    )
