"""A call's prompts, whether ids, text, chats or episodes, as checked requests for the engine."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sampler.api import EngineInfo, GroupRequest
from sampler.errors import InvalidRequestError
from sampler.frontend import limits
from sampler.frontend.calls import Content, GenerateCall, Prompt
from sampler.frontend.chat import ChatTemplate
from sampler.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncodedPrompt:
    request: GroupRequest
    reported_ids: NDArray[np.int32]
    """What the client is told of the prompt: all of it, or what a next turn has appended."""
    resumed: list[int]
    """Its last tokens that count as new text."""
    overflows: bool
    """Whether it is an episode with no room for its next turn."""

    def for_engine(self) -> GroupRequest:
        """An episode that overflows keeps its place in the job, as a request that needs no step."""
        if self.overflows:
            return replace(self.request, prompt=[0], max_new_tokens=0, routes_from=0, routes=False)
        return self.request


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer | None, info: EngineInfo) -> None:
        self._info = info
        eos = tokenizer.eos_token_id if tokenizer else None
        self._eos_token_ids = info.eos_token_ids.union([] if eos is None else [eos])
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, self._eos_token_ids) if tokenizer else None

    def encode(self, call: GenerateCall) -> list[EncodedPrompt]:
        limits.require(
            self._tokenizer or not call.stop,
            "stop strings need a tokenizer, and this model has none; use stop_token_ids",
        )
        stops = frozenset(call.stop_token_ids).union([] if call.ignore_eos else self._eos_token_ids)
        encoded = []
        for index, prompt in enumerate(call.prompts):
            with limits.naming(f"prompt {index}"):
                encoded.append(self._encode(prompt, stops, call.routes))
        return encoded

    def _encode(self, prompt: Prompt, stops: frozenset[int], routes: bool) -> EncodedPrompt:
        info, ids = self._info, self._token_ids(prompt.content)
        limits.require(len(ids), "it is empty")
        if (resumed := prompt.resumed_tokens) >= len(ids):
            raise InvalidRequestError(f"{resumed} of its {len(ids)} tokens cannot be resumed")
        limits.require(
            prompt.routes_from < len(ids),
            f"routes_from {prompt.routes_from} is beyond the last of its {len(ids)} tokens",
        )
        reported, overflows = ids, False
        max_new_tokens = min(prompt.max_new_tokens, info.max_model_len)
        if prompt.next_turn:
            given = prompt.next_turn.given
            added = ids[:0] if given is None else self._token_ids(given, after=int(ids[-1]))
            limits.require(not (resumed and len(added)), "it cannot be both resumed and extended")
            room = min(info.max_model_len, info.kv_tokens + 1) - len(ids) - len(added)
            overflows = given is None or room <= 0
            reported = ids[:0] if overflows else added
            ids, max_new_tokens = np.concatenate([ids, reported]), min(max_new_tokens, room)
        request = GroupRequest(
            prompt=ids.tolist(),
            seed=prompt.seed,
            n=prompt.n,
            first_sample=prompt.first_sample,
            max_new_tokens=max_new_tokens,
            sampling=replace(prompt.sampling, top_k=min(prompt.sampling.top_k, info.vocab_size)),
            stop_token_ids=stops,
            routes=routes,
            routes_from=prompt.routes_from,
            adapter=prompt.adapter,
        )
        encoded = EncodedPrompt(request, reported, request.prompt[len(ids) - resumed :], overflows)
        limits.check_group(encoded.for_engine(), ids[:1] if overflows else ids, info)
        return encoded

    def _token_ids(self, content: Content, after: int | None = None) -> NDArray[np.int32]:
        """`after` is the last token of the episode that the content continues, if it does."""
        if isinstance(content, np.ndarray):
            return content
        if self._tokenizer is None or self._template is None:
            raise InvalidRequestError("this model has no tokenizer, so it takes only token ids")
        if isinstance(content, str):
            tokenizer = self._tokenizer
            ids = (tokenizer.encode if after is None else tokenizer.encode_continuation)(content)
        elif after is None:
            ids = self._template.encode(content)
        else:
            ids = self._template.encode_suffix(content, after)
        return np.array(ids, np.int32)
