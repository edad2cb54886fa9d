"""The plain data that goes into an engine and comes out, and `EngineClient`, which takes it.

One engine and a fleet of replicas both implement the protocols here. Everything above them,
from tokenizing to the order of a weight update, is written once against these.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

ExpertIds = NDArray[np.uint8 | np.int16]
FinishReason = Literal["stop", "length", "abort", "error"]
Staging = Literal["host", "kv_pool", "gpu", "in_place"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy: it ignores truncation and reports temperature-1 logprobs."""
    top_p: float = 1.0
    top_k: int = 0
    top_logprobs: int = 0
    """How many of the likeliest tokens to report for each draw."""

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
    """`n` samples of one prompt.

    A draw is keyed by (seed, sample index, position in prompt plus completion). A partial
    rollout therefore continues unchanged if its tokens are appended to its prompt.
    """

    prompt: list[int]
    seed: int
    """The prompt's own seed, from 0 to 2**64 - 1."""
    n: int = 1
    first_sample: int = 0
    max_new_tokens: int = 256
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    """Every id that ends a rollout; the engine adds no EOS of its own."""
    routes: bool = False
    routes_from: int = 0
    """The first of the prompt's rows of routes to return; at most len(prompt) - 1."""
    adapter: str | None = None
    """A LoRA adapter's name, or None for the base."""

    @property
    def samples(self) -> range:
        return range(self.first_sample, self.first_sample + self.n)


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """The logprob of each token from `start` on."""

    tokens: list[int]
    temperature: float = 1.0
    forced_routes: NDArray[np.int16] | None = None
    """[len(tokens) - 1, MoE layers, top_k]; -1 in a whole top_k row lets the router choose."""
    start: int = 1
    """From 1 to len(tokens)."""
    top_logprobs: int = 0
    adapter: str | None = None

    samples = range(1)


Request = GroupRequest | ScoreRequest


@dataclass(slots=True)
class TokenDelta:
    """The newest tokens of an unfinished sample."""

    request_index: int
    sample_index: int
    start: int
    """How many of the sample's new tokens come before these."""
    token_ids: list[int]
    attempt: int = 0
    """Rises when a fleet loses a replica and draws tokens again. `start` then goes back."""
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished sample. A score's "new tokens" are its request's `tokens[start:]`."""

    request_index: int
    sample_index: int
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int64]
    """Of the request's adapter, or else of the base."""
    support_sizes: NDArray[np.int32] | None
    """Under top-p or top-k, how many of the likeliest tokens each draw was among."""
    prompt_routes: ExpertIds | None
    """[prompt - 1 - routes_from, MoE layers, top_k], one array for samples that shared a prefill.

    None if routes were not asked for, or an abort or an error came before the first token.
    """
    routes: ExpertIds | None
    """[new tokens, MoE layers, top_k]: the rows after `prompt_routes`."""
    finish_reason: FinishReason
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    error: str = ""
    top_token_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    """These two are [new tokens, k], if the likeliest tokens were asked for."""

    @property
    def per_token(self) -> dict[str, NDArray[Any]]:
        """Its arrays that have an entry for each new token, by field."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and name != "prompt_routes"
        }


@dataclass(frozen=True, eq=False)
class Job:
    """The requests of one call. Its callbacks run on the engine's thread, so keep them short."""

    requests: Sequence[Request]
    on_completions: Callable[["Job", list[Completion]], object]
    on_deltas: Callable[["Job", list[TokenDelta]], object] | None = None


@dataclass(frozen=True)
class Gpu:
    """As in weights.proto."""

    uuid: str
    nccl_host: str
    rank: int = 0


@dataclass(frozen=True, kw_only=True)
class WeightsInfo:
    """As `DescribeResponse` in weights.proto."""

    dtype: str
    other_dtypes: dict[str, str]
    weight_bytes: int
    gpu_uuid: str
    nccl_host: str
    nccl_version: str
    computation: dict[str, str]
    lossy_format: str = ""
    rounded_axes: dict[str, int] = field(default_factory=dict)
    unused_prefixes: Sequence[str] = ()
    gpus: Sequence[Gpu] = ()


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What never changes while an engine runs."""

    folder: str
    """Where the checkpoint's config and tokenizer are."""
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_model_len: int
    max_running: int
    kv_tokens: int
    """The longest sequence that the KV cache can hold."""
    num_experts: int
    moe_layers: int
    top_k: int
    platform: str
    """The hardware and software on which a rollout's bits depend."""
    weights: WeightsInfo
    has_experts: Sequence[bool] = ()
    """For each layer."""
    max_adapters: int = 0
    max_adapter_rank: int = 0

    def empty_completion(self, request: Request, index: int, sample: int) -> Completion:
        """A sample that was aborted before any engine had started on it."""
        group = request if isinstance(request, GroupRequest) else None
        no_routes = np.empty((0, self.moe_layers, self.top_k), np.int16)
        k = (request.sampling if isinstance(request, GroupRequest) else request).top_logprobs
        return Completion(
            request_index=index,
            sample_index=sample,
            token_ids=np.empty(0, np.int32),
            logprobs=np.empty(0, np.float32),
            versions=np.empty(0, np.int64),
            support_sizes=np.empty(0, np.int32) if group and group.sampling.truncates else None,
            prompt_routes=None,
            routes=no_routes if group is None or group.routes else None,
            finish_reason="abort",
            cached_tokens=0,
            top_token_ids=np.empty((0, k), np.int32) if k else None,
            top_logprobs=np.empty((0, k), np.float32) if k else None,
        )


@dataclass(kw_only=True)
class Totals:
    """Counts since start-up."""

    steps: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(kw_only=True)
class EngineStatus(Totals):
    """`StatusResponse` in sampler.proto describes each field."""

    model: str
    device: str
    dtype: str
    expert_dtype: str
    moe_backend: str
    attention_backend: str
    bit_exact: bool
    weight_version: int
    running: int
    waiting: int
    kv_tokens: int
    kv_tokens_used: int
    replicas: Sequence[dict[str, object]] = ()


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: Sequence[int]
    dtype: str


@dataclass(frozen=True)
class Chunk:
    """A run of an update's byte stream. weights.proto describes this and the two buckets."""

    size: int
    checksum: int
    data: bytes | memoryview = b""
    bucket_offset: int = 0
    sparse: bool = False
    finite: bool = False


@dataclass(frozen=True)
class IpcBucket:
    handle: bytes


@dataclass(frozen=True)
class NcclBucket:
    size: int
    unique_id: bytes
    trainer: Gpu | None = None
    handle: bytes = b""


Bucket = IpcBucket | NcclBucket


@dataclass(frozen=True)
class NcclGroup:
    """A communicator, in which a store's ranks take the places from `first_rank` on."""

    id: bytes
    size: int
    first_rank: int = 1


class WeightStore(Protocol):
    """An engine's weights. Call its methods only on the engine's control thread.

    An update is `begin`, then the methods down to `commit` in this order, and always `end`.
    Running out of memory, on the host or the GPU, raises MemoryError.
    """

    version: int
    asleep: bool

    @property
    def missing(self) -> str | None:
        """Why there are no weights to serve, if there are none."""

    @property
    def excerpts(self) -> dict[str, bytes]:
        """The first values of a few live weights, in float32. Any thread may read them."""

    def begin(self, bucket: Bucket | None, lease: float) -> bool:
        """Returns whether it holds the last commit, as sparse chunks need."""

    def declare(self, tensors: Sequence[TensorInfo], complete: bool = False) -> None:
        """Appends tensors to the stream. If they are `complete`, their coverage is checked now."""

    def stage(self, staging: Staging) -> None:
        """Chooses where chunks wait for the commit. It may be called again after a failure."""

    def nccl_members(self) -> tuple[int, NcclGroup | None]:
        """How many ranks take this update by NCCL, and the communicator that they all hold."""

    def new_nccl_id(self) -> bytes: ...

    def connect(self, group: NcclGroup, check_cancelled: Callable[[], None]) -> None:
        """Waits until all ranks of the communicator have joined, unless it is held already."""

    def write(self, chunk: Chunk) -> None: ...

    def verify(self) -> None:
        """Raises whatever would keep the update from committing."""

    def commit(self, version: int) -> None:
        """No step may run meanwhile."""

    def end(self) -> None:
        """Rolls back an update that has not committed."""

    def export(self, offset: int) -> tuple[list[TensorInfo], Chunk] | None:
        """The live weights as an update's stream: its chunk at `offset`, or None at its end.

        The chunk comes with the tensors that begin in it.
        """

    def sleep(self, deep: bool) -> None:
        """Gives the GPU's memory back. The engine must be suspended."""

    def wake(self) -> None: ...


class AdapterStore(Protocol):
    """An engine's LoRA adapters. They outlast sleep, and updates of the base.

    An update is `begin`, then the methods down to `commit` in this order, and always `end`. Updates
    of different names may run side by side, but call `commit` and `drop` on the control thread.
    The caller keeps the number of names within `max_adapters`.
    """

    def begin(self, name: str, config_json: str, tensors: Sequence[TensorInfo]) -> None:
        """Raises WeightError unless such an adapter can be served."""

    def write(self, name: str, chunk: Chunk) -> None: ...

    def verify(self, name: str) -> None: ...

    def commit(self, name: str, version: int) -> float:
        """Between two steps. The adapter's samples go on under it. Returns the pause in seconds."""

    def end(self, name: str) -> None: ...

    def drop(self, name: str) -> None:
        """A sample that still asks for it ends with an error."""


class JobRunner(Protocol):
    """None of these blocks, and each ignores a job or a sample that has ended."""

    def submit(self, job: Job) -> None:
        """The requests must have passed the front end's checks."""

    def stop(self, job: Job, deltas: Sequence[TokenDelta]) -> None:
        """Ends the samples that these deltas came from, with "stop". They may have grown since."""

    def abort_job(self, job: Job) -> None:
        """Ends the job's samples with "abort", and delivers what they have."""

    def cancel(self, job: Job) -> None:
        """Frees what is left of the job, and delivers none of it."""


class EngineClient(JobRunner, Protocol):
    """Any thread may call it, but only `status` and a `JobRunner`'s methods return at once."""

    info: EngineInfo
    crashed: Future[BaseException]

    @property
    def weights(self) -> WeightStore: ...

    @property
    def adapters(self) -> AdapterStore: ...

    @property
    def control(self) -> Executor:
        """The one thread on which updates, sleep and other changes to the engine take turns."""

    def status(self) -> EngineStatus: ...

    def check_alive(self) -> None:
        """Raises UnavailableError if no job can make progress."""

    def abort(self, adapter: str | None = None) -> int:
        """Aborts every job, or just one adapter's samples. Returns how many samples that ended."""

    def suspend(self) -> None:
        """Runs no step until `resume`, and empties the KV cache. Samples keep their tokens."""

    def resume(self) -> None: ...

    def rank_speeds(self) -> dict[int, list[float]]:
        """Times the expert-parallel ranks of each replica, in a short pause."""

    def close(self) -> None: ...
