"""The arguments of each call, for both clients, and the requests that they become. No I/O."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from sampler_protos import codec
from sampler_protos.channels import MAX_MESSAGE_BYTES
from sampler_protos.errors import invalid
from sampler_protos.types import Rollout
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import arguments
from trainer_bridge.arguments import Adapters, ChatOptions, Integers, Prompt
from trainer_bridge.continuation import Continuation
from trainer_bridge.generation import Generation

Carried = Rollout | tuple[Rollout, Prompt | None]
"""A rollout to resume, or a rollout and what it is given before its next turn."""


def generation(
    prompts: Iterable[Prompt | Carried | Sequence[Carried]],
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
    *,
    chat_options: ChatOptions = None,
    routes_from: int | Integers = 0,
    top_logprobs: int = 0,
    progress: bool = False,
    adapter: Adapters = None,
) -> Generation:
    """A prompt is token ids, text or chat messages. `max_new_tokens`, `seed`, `chat_options`,
    `routes_from` and `adapter` may be lists, one per prompt. One integer seed is hashed with each
    prompt's index; a list is used as given.

    In a prompt's place may stand a rollout to `resume`, a pair (rollout, given) to `extend`, or a
    group of those. They keep their own seed, sampling settings and adapter, and a resumed one its
    limit.
    """
    entries = arguments.listed("prompts", prompts)
    call = _empty_call(stop, stop_token_ids, ignore_eos, timeout, progress)
    request, count = call.request, len(entries)
    request.n = arguments.unsigned("n", n)
    request.sampling.CopyFrom(arguments.sampling(temperature, top_p, top_k, top_logprobs))
    request.routes = routes = arguments.flag("routes", routes)
    limits = _each("max_new_tokens", max_new_tokens, count)
    first_rows = _each("routes_from", routes_from, count)
    options = arguments.chat_options(chat_options, count, "prompts")
    seeds, adapters = _seeds(seed, count), arguments.adapters(adapter, count, "prompts")
    for index, entry in enumerate(entries):
        name = f"prompt {index}"
        if (carried := _carried(name, entry)) is None:
            prompt = pb.Prompt(
                **arguments.content(name, entry, options[index]),
                max_new_tokens=limits[index],
                seed=seeds[index],
                routes_from=first_rows[index],
                adapter=adapters[index] or "",
            )
            call.add_prompt(name, prompt)
            continue
        members = []
        for each in carried:
            rollout = each if isinstance(each, Rollout) else each[0]
            if routes and rollout.routes is None:
                raise invalid(f"{name} has a rollout that was generated without routes=True")
            if isinstance(each, Rollout):
                member = _resumed(name, each, each.requested_tokens, each.adapter, top_logprobs)
            else:
                settings = limits[index], rollout.adapter, options[index], top_logprobs
                member = _extended(name, rollout, each[1], *settings)
            members.append(member)
        call.add_rollouts(name, members)
    _check_size("the prompts", request)
    return call


def resumption(
    rollouts: Iterable[Rollout],
    *,
    max_new_tokens: int | Integers | None = None,
    stop: str | Iterable[str] = (),
    stop_token_ids: Iterable[int] = (),
    ignore_eos: bool = False,
    timeout: float | None = None,
    progress: bool = False,
    adapter: Adapters | EllipsisType = ...,
) -> Generation:
    """Give the stops of the first call. Seed, sampling settings and limit come from each rollout.
    `max_new_tokens` replaces the limit, and counts the tokens already in the turn: one number, one
    per rollout, or the first call's list of one per prompt. Each rollout keeps its own adapter,
    unless `adapter` is given: a name or None, or one of those per rollout.
    """
    partial = _flat(rollouts)
    limits = _limits(partial, max_new_tokens, [r.finish_reason == "abort" for r in partial])
    call = _empty_call(stop, stop_token_ids, ignore_eos, timeout, progress)
    for index, each in enumerate(zip(partial, limits, _adapters(partial, adapter), strict=True)):
        name = f"rollout {index}"
        call.add_rollouts(name, [_resumed(name, *each, 0)])
    _check_size("the rollouts", call.request)
    return call


def extension(
    rollouts: Iterable[Rollout],
    given: Iterable[Prompt | None],
    *,
    max_new_tokens: int | Integers | None = None,
    stop: str | Iterable[str] = (),
    stop_token_ids: Iterable[int] = (),
    ignore_eos: bool = False,
    timeout: float | None = None,
    chat_options: ChatOptions = None,
    top_logprobs: int = 0,
    progress: bool = False,
    adapter: Adapters | EllipsisType = ...,
) -> Generation:
    """`given[i]` is token ids, text or new chat messages, and may be empty. A rollout that is given
    None, or has ended in an error, comes back as it is. The options are those of `resume`, but
    `max_new_tokens` counts the new turn alone, and defaults to the limit of the turn before.
    Unless `top_logprobs` is given, a rollout gets as many as it has.
    """
    episodes = _flat(rollouts)
    replies = arguments.one_each("given", given, len(episodes), "rollouts")
    limits = _limits(episodes, max_new_tokens, [reply is not None for reply in replies])
    options = arguments.chat_options(chat_options, len(episodes), "rollouts")
    call = _empty_call(stop, stop_token_ids, ignore_eos, timeout, progress)
    adapters = _adapters(episodes, adapter)
    for index, each in enumerate(zip(episodes, replies, limits, adapters, options, strict=True)):
        name = f"rollout {index}"
        call.add_rollouts(name, [_extended(name, *each, top_logprobs)])
    _check_size("the rollouts", call.request)
    return call


def _empty_call(
    stop: Any, stop_token_ids: Any, ignore_eos: Any, timeout: Any, progress: Any
) -> Generation:
    stops = (
        [stop] if isinstance(stop, str) else arguments.listed("stop", () if stop is None else stop)
    )
    stop_ids = arguments.listed("stop_token_ids", () if stop_token_ids is None else stop_token_ids)
    request = pb.GenerateRequest(
        stop=[arguments.text("a stop string", string) for string in stops],
        stop_token_ids=[arguments.unsigned("a stop token id", token) for token in stop_ids],
        ignore_eos=arguments.flag("ignore_eos", ignore_eos),
        reuse_prompts=True,
    )
    return Generation(request, arguments.timeout(timeout), arguments.flag("progress", progress))


def _carried(name: str, entry: Any) -> list[Carried] | None:
    """The rollouts that an entry of `prompts` holds, or None if it is a prompt."""

    def is_one(value: Any) -> bool:
        match value:
            case Rollout():
                return True
            case tuple((Rollout(), given)):
                return not is_one(given)
        return False

    if is_one(entry):
        return [entry]
    if not (isinstance(entry, list | tuple) and entry and is_one(entry[0])):
        return None
    if not all(map(is_one, entry)):
        raise invalid(f"{name}: a group holds only rollouts and tuples (rollout, given)")
    return list(entry)


def _resumed(
    name: str, rollout: Rollout, limit: Any, adapter: str | None, top_logprobs: int
) -> Rollout | Continuation:
    if rollout.finish_reason != "abort":
        return rollout
    return Continuation(rollout, _limit(name, limit), adapter, None, top_logprobs)


def _extended(
    name: str,
    rollout: Rollout,
    given: Prompt | None,
    limit: Any,
    adapter: str | None,
    options_json: str,
    top_logprobs: int,
) -> Rollout | Continuation:
    if given is None or rollout.finish_reason == "error":
        return rollout
    content = arguments.content(f"what {name} is given", given, options_json)
    # Empty text needs no tokenizer.
    turn = pb.NextTurn() if content.get("text") == "" else pb.NextTurn(**content)
    return Continuation(rollout, _limit(name, limit), adapter, turn, top_logprobs)


def _flat(rollouts: Any) -> list[Rollout]:
    flat = arguments.listed("rollouts", rollouts)
    if not all(isinstance(rollout, Rollout) for rollout in flat):
        raise invalid("rollouts must be a flat list of Rollout, not a list of groups")
    return flat


def _adapters(rollouts: list[Rollout], given: Adapters | EllipsisType) -> list[str | None]:
    if isinstance(given, EllipsisType):
        return [rollout.adapter for rollout in rollouts]
    return arguments.adapters(given, len(rollouts), "rollouts")


def _limit(name: str, limit: Any) -> int:
    if limit is None:
        raise invalid(f"{name} does not record its limit, so pass max_new_tokens")
    return arguments.unsigned("max_new_tokens", limit)


def _limits(rollouts: list[Rollout], given: Any, continues: list[bool]) -> list[Any]:
    """One for each rollout. Only those of the rollouts that continue are used."""
    if given is None:
        return [rollout.requested_tokens for rollout in rollouts]
    if not arguments.is_list(given):
        return [given] * len(rollouts)
    values = [
        arguments.unsigned("max_new_tokens", v) for v in arguments.listed("max_new_tokens", given)
    ]
    used = [index for index, continued in enumerate(continues) if continued]
    prompts = max((rollout.prompt_index + 1 for rollout in rollouts), default=0)

    # A list may have an entry per rollout or per prompt. The first call's limits tell which.
    readings = [values] if len(values) == len(rollouts) else []
    if len(values) >= prompts:
        readings.append([values[rollout.prompt_index] for rollout in rollouts])
    for reading in readings:
        if all(reading[index] == rollouts[index].requested_tokens for index in used):
            return reading
    if len(values) not in (len(rollouts), prompts):
        raise invalid(
            f"max_new_tokens has {len(values)} entries for {len(rollouts)} rollouts "
            f"of {prompts} prompts"
        )
    if any(readings[0][index] != readings[-1][index] for index in used):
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
    progress: bool

    def messages(self, owner: str) -> Iterator[pb.ScoreRequest]:
        if self.requests:
            self.requests[0].owner = owner
        return iter(self.requests)


def scoring(
    sequences: Iterable[Integers | Rollout],
    temperature: float | None = 1.0,
    routes: Sequence[Integers | None] | None = None,
    timeout: float | None = None,
    *,
    top_logprobs: int = 0,
    progress: bool = False,
    adapter: Adapters = None,
) -> Scoring:
    """A sequence is token ids, or a rollout whose `token_ids` are scored after its prompt.
    `temperature=None` takes each rollout's own. `routes` forces the experts: one array [length - 1,
    MoE layers, top_k] or None per sequence; where all top_k ids are -1, the router chooses.
    The base scores every sequence, unless `adapter` has a name for all or one for each.
    """
    k = arguments.unsigned("top_logprobs", top_logprobs)
    requests = [
        _score_request(f"sequence {index}", sequence, temperature, k)
        for index, sequence in enumerate(arguments.listed("sequences", sequences))
    ]
    adapters = arguments.adapters(adapter, len(requests), "sequences")
    for request, name in zip(requests, adapters, strict=True):
        request.adapter = name or ""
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
    return Scoring(requests, arguments.timeout(timeout), arguments.flag("progress", progress))


def _score_request(name: str, sequence: Any, temperature: Any, k: int) -> pb.ScoreRequest:
    start = 0
    if isinstance(sequence, Rollout):
        temperature = sequence.temperature if temperature is None else temperature
        start, sequence = len(sequence.prompt_ids), [*sequence.prompt_ids, *sequence.token_ids]
        if not start:
            raise invalid(f"{name} is a rollout with no prompt")
    elif _carried(name, sequence):
        raise invalid("score takes rollouts, not groups: [r for g in groups for r in g]")
    return pb.ScoreRequest(
        token_ids=arguments.token_ids(name, sequence),
        temperature=arguments.real("temperature", temperature),
        start=start,
        top_logprobs=k,
    )


def _check_size(what: str, message: pb.GenerateRequest | pb.ScoreRequest) -> None:
    # gRPC's own refusal has the code of a full queue, which invites a retry.
    if (size := message.ByteSize()) > MAX_MESSAGE_BYTES:
        raise invalid(f"{what} take {size} bytes in one message; the limit is {MAX_MESSAGE_BYTES}")


def _each(name: str, value: Any, count: int, bits: int = 32) -> list[int]:
    """One number for each prompt, from a list of them or from one for all."""
    if not arguments.is_list(value):
        return [arguments.unsigned(name, value, bits)] * count
    values = arguments.one_each(name, value, count, "prompts")
    return [arguments.unsigned(name, own, bits) for own in values]


def _seeds(seed: Any, count: int) -> Sequence[int | None]:
    """Hashed here, since a prompt's index in the request differs once rollouts stand before it."""
    if seed is None:
        return [None] * count
    if arguments.is_list(seed):
        return _each("seed", seed, count, bits=64)
    seed = arguments.unsigned("seed", seed, bits=64)
    return [codec.prompt_seed(seed, index) for index in range(count)]
