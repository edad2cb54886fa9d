"""The tokens of a call's unfinished samples, on their way to its client."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sampler.api import Completion, TokenDelta

# Together they keep a response far below gRPC's limit.
_BATCH_TOKENS, _BATCH_DELTAS = 32_768, 1024
_REDRAWN = "a replica was lost, and tokens that had been streamed were drawn again differently"


@dataclass
class _Sample:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sent: int = 0
    diverged: bool = False
    """Whether tokens that were sent have been drawn again differently."""


class TokenStream:
    """Deltas that wait for a slow client are merged. Only `check` runs off the event loop."""

    def __init__(self, on_unsent: Callable[[], None]) -> None:
        self._on_unsent = on_unsent
        self._samples: dict[tuple[int, int], _Sample] = defaultdict(_Sample)
        self._unsent: dict[tuple[int, int], _Sample] = {}
        self._ended: set[tuple[int, int]] = set()

    def put(self, deltas: Sequence[TokenDelta]) -> None:
        for delta in deltas:
            # The search for stop strings may hand a delta on after its sample's completion.
            if (key := (delta.request_index, delta.sample_index)) in self._ended:
                continue
            sample = self._samples[key]
            # After losing a replica, a fleet starts again from an earlier token.
            sent = sample.tokens[delta.start : sample.sent][: len(delta.token_ids)]
            if sent != delta.token_ids[: len(sent)]:
                sample.diverged = True
                del sample.tokens[sample.sent :], sample.logprobs[sample.sent :]
            start = delta.start + len(sent)
            if not sample.diverged and sample.sent <= start <= len(sample.tokens):
                sample.tokens[start:] = delta.token_ids[len(sent) :]
                sample.logprobs[start:] = delta.logprobs[len(sent) :]
                self._unsent[key] = sample
        self._on_unsent()

    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def take(self) -> list[TokenDelta]:
        deltas, room = list[TokenDelta](), _BATCH_TOKENS
        for key, sample in list(self._unsent.items())[:_BATCH_DELTAS]:
            start, end = sample.sent, min(len(sample.tokens), sample.sent + room)
            if start < end:
                tokens, logprobs = sample.tokens[start:end], sample.logprobs[start:end]
                deltas.append(TokenDelta(*key, start, tokens, logprobs=logprobs))
                sample.sent, room = end, room - len(tokens)
            if end == len(sample.tokens):
                del self._unsent[key]
        return deltas

    def end(self, completions: Sequence[Completion]) -> None:
        """No more deltas are sent for these samples."""
        for completion in completions:
            self._ended.add(key := (completion.request_index, completion.sample_index))
            self._unsent.pop(key, None)

    def check(self, completion: Completion) -> Completion:
        """Fails a sample that has ended, if it does not begin with the tokens that were sent."""
        sample = self._samples.pop((completion.request_index, completion.sample_index), None)
        if sample is None or completion.finish_reason == "error":
            return completion
        drawn = completion.token_ids[: sample.sent].tolist()
        sent = sample.tokens[: len(drawn) if completion.finish_reason == "abort" else sample.sent]
        if drawn == sent:
            return completion
        return replace(completion, finish_reason="error", error=_REDRAWN)
