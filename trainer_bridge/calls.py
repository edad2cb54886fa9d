"""What each call sends and what it makes of the replies, for both clients. No I/O."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sampler_protos import codec
from sampler_protos.channels import MAX_MESSAGE_BYTES
from sampler_protos.errors import invalid
from sampler_protos.partial import join_partial
from sampler_protos.types import Rollout
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import arguments
from trainer_bridge.arguments import Integers, Prompt


@dataclass(frozen=True)
class Generation:
    request: pb.GenerateRequest
    timeout: float | None

    def __post_init__(self) -> None:
        _check_size("the prompts", self.request)

    def message(self, owner: str) -> pb.GenerateRequest:
        self.request.owner = owner
        return self.request

    def groups(self, rollouts: Iterable[Rollout]) -> list[list[Rollout]]:
        groups: list[list[Rollout]] = [[] for _ in self.request.prompts]
        for rollout in sorted(rollouts, key=lambda rollout: rollout.sample_index):
            groups[rollout.prompt_index].append(rollout)
        return groups


def generation(
    prompts: Iterable[Prompt],
    n: int = 1,
    max_new_tokens: int | Integers = 256,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | Integers | None = None,
    stop: str | Iterable[str] = (),
    stop_token_ids: Iterable[int] = (),
    ignore_eos: bool = False,
    routes: bool = False,
    timeout: float | None = None,
) -> Generation:
    """A prompt is token ids, text or chat messages. `max_new_tokens` and `seed` may be lists, one
    per prompt. One integer seed is hashed with each prompt's index; a list is used as given.
    """
    stops = (
        [stop] if isinstance(stop, str) else arguments.listed("stop", () if stop is None else stop)
    )
    stop_ids = arguments.listed("stop_token_ids", () if stop_token_ids is None else stop_token_ids)
    request = pb.GenerateRequest(
        prompts=[
            arguments.prompt(f"prompt {index}", prompt)
            for index, prompt in enumerate(arguments.listed("prompts", prompts))
        ],
        n=arguments.unsigned("n", n),
        sampling=_sampling(temperature, top_p, top_k),
        stop=[arguments.text("a stop string", string) for string in stops],
        stop_token_ids=[arguments.unsigned("a stop token id", token) for token in stop_ids],
        ignore_eos=arguments.flag("ignore_eos", ignore_eos),
        routes=arguments.flag("routes", routes),
        reuse_prompts=True,
    )
    _set_for_prompts(request, "max_new_tokens", max_new_tokens, bits=32)
    if seed is not None:
        _set_for_prompts(request, "seed", seed, bits=64)
    return Generation(request, arguments.timeout(timeout))


@dataclass(frozen=True)
class Resumption:
    generation: Generation
    rollouts: list[Rollout]

    def joined(self, groups: list[list[Rollout]]) -> list[Rollout]:
        rests = (group[0] for group in groups)
        return [
            _join(rollout, next(rests)) if rollout.finish_reason == "abort" else rollout
            for rollout in self.rollouts
        ]


def resumption(
    rollouts: Iterable[Rollout],
    *,
    max_new_tokens: int | Integers | None = None,
    stop: str | Iterable[str] = (),
    stop_token_ids: Iterable[int] = (),
    ignore_eos: bool = False,
    timeout: float | None = None,
) -> Resumption:
    """Give the stops of the first call. Seed, sampling settings and limit come from each rollout.
    `max_new_tokens` replaces the limit, and counts the tokens already there: one number, one per
    rollout, or the first call's list of one per prompt.
    """
    given = arguments.listed("rollouts", rollouts)
    if not all(isinstance(rollout, Rollout) for rollout in given):
        raise invalid("rollouts must be a flat list of Rollout, not a list of groups")
    limits = _limits(given, max_new_tokens)
    call = generation(
        [], stop=stop, stop_token_ids=stop_token_ids, ignore_eos=ignore_eos, timeout=timeout
    )
    for index, (rollout, limit) in enumerate(zip(given, limits, strict=True)):
        if rollout.finish_reason != "abort":
            continue
        if limit is None:
            raise invalid(f"rollout {index} does not record its limit, so pass max_new_tokens")
        done = len(rollout.token_ids)
        if done > (limit := arguments.unsigned("max_new_tokens", limit)):
            raise invalid(f"rollout {index} already has {done} tokens, over max_new_tokens {limit}")
        call.request.routes |= rollout.routes is not None
        call.request.prompts.add(
            token_ids=arguments.token_ids(
                f"rollout {index}", [*rollout.prompt_ids, *rollout.token_ids]
            ),
            seed=rollout.seed,
            max_new_tokens=limit - done,
            sampling=_sampling(rollout.temperature, rollout.top_p, rollout.top_k),
            first_sample=rollout.sample_index,
            resumed_tokens=done,
        )
    _check_size("the rollouts", call.request)
    return Resumption(call, given)


def _limits(rollouts: list[Rollout], given: Any) -> list[Any]:
    """One for each rollout. Those of rollouts that were not aborted are never used."""
    if given is None:
        return [rollout.requested_tokens for rollout in rollouts]
    if not arguments.is_list(given):
        return [given] * len(rollouts)
    values = [
        arguments.unsigned("max_new_tokens", v) for v in arguments.listed("max_new_tokens", given)
    ]
    aborted = [index for index, r in enumerate(rollouts) if r.finish_reason == "abort"]
    prompts = max((rollout.prompt_index + 1 for rollout in rollouts), default=0)

    # A list may have an entry per rollout or per prompt. The first call's limits tell which.
    readings = [values] if len(values) == len(rollouts) else []
    if len(values) >= prompts:
        readings.append([values[rollout.prompt_index] for rollout in rollouts])
    for reading in readings:
        if all(reading[index] == rollouts[index].requested_tokens for index in aborted):
            return reading
    if len(values) not in (len(rollouts), prompts):
        raise invalid(
            f"max_new_tokens has {len(values)} entries for {len(rollouts)} rollouts "
            f"of {prompts} prompts"
        )
    if any(readings[0][index] != readings[-1][index] for index in aborted):
        warnings.warn(
            "max_new_tokens is read as one entry per rollout, in the order given, though it could "
            "also be one per prompt. To be explicit, leave it out and pass each rollout as "
            "dataclasses.replace(rollout, requested_tokens=limit)",
            stacklevel=4,
        )
    return readings[0]


@dataclass(frozen=True)
class Scoring:
    requests: list[pb.ScoreRequest]
    timeout: float | None

    def messages(self, owner: str) -> Iterator[pb.ScoreRequest]:
        if self.requests:
            self.requests[0].owner = owner
        return iter(self.requests)


def scoring(
    sequences: Iterable[Integers],
    temperature: float = 1.0,
    routes: Sequence[Integers | None] | None = None,
    timeout: float | None = None,
) -> Scoring:
    """A sequence is token ids. `routes` forces the experts: one array [length - 1, MoE layers,
    top_k] or None per sequence; where all top_k ids are -1, the router chooses.
    """
    temperature = arguments.real("temperature", temperature)
    requests = [
        pb.ScoreRequest(
            token_ids=arguments.token_ids(f"sequence {index}", sequence), temperature=temperature
        )
        for index, sequence in enumerate(arguments.listed("sequences", sequences))
    ]
    if routes is not None:
        for index, forced in enumerate(
            arguments.one_each("routes", routes, len(requests), "sequences")
        ):
            if forced is None:
                continue
            array = arguments.integers(f"routes of sequence {index}", forced, "<i2", ndim=3)
            shape, data = codec.pack_routes(array)
            requests[index].route_shape.CopyFrom(shape)
            requests[index].routes = data
            _check_size(f"the routes of sequence {index}", requests[index])
    return Scoring(requests, arguments.timeout(timeout))


def _check_size(what: str, message: pb.GenerateRequest | pb.ScoreRequest) -> None:
    # gRPC's own refusal has the code of a full queue, which invites a retry.
    if (size := message.ByteSize()) > MAX_MESSAGE_BYTES:
        raise invalid(f"{what} take {size} bytes in one message; the limit is {MAX_MESSAGE_BYTES}")


def _sampling(temperature: float, top_p: float, top_k: int) -> pb.Sampling:
    return pb.Sampling(
        temperature=arguments.real("temperature", temperature),
        top_p=arguments.real("top_p", top_p),
        top_k=arguments.unsigned("top_k", top_k),
    )


def _set_for_prompts(request: pb.GenerateRequest, name: str, value: Any, bits: int) -> None:
    if not arguments.is_list(value):
        setattr(request, name, arguments.unsigned(name, value, bits))
        return
    values = arguments.one_each(name, value, len(request.prompts), "prompts")
    for prompt, own in zip(request.prompts, values, strict=True):
        setattr(prompt, name, arguments.unsigned(name, own, bits))


def _join(start: Rollout, rest: Rollout) -> Rollout:
    limit = len(start.token_ids) + (rest.requested_tokens or 0)
    return replace(join_partial(start, rest), text=rest.text, requested_tokens=limit)
