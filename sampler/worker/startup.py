"""From options to a runner with its model loaded."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import torch

from sampler.distributed import RankGroup
from sampler.errors import StartupError
from sampler.model.adapter_check import AdapterRoom
from sampler.model.adapter_slots import AdapterSlots
from sampler.model.checkpoint import Checkpoint
from sampler.model.decoder import Decoder
from sampler.model.random_weights import randomize
from sampler.model.shard import Shard
from sampler.model.weight_map import WeightMap
from sampler.model.weights import allocate_weights
from sampler.options import EngineOptions
from sampler.scheduling.drafts import AUTO_DRAFTS, MAX_DRAFTS
from sampler.worker.memory import GIB, free_bytes
from sampler.worker.runner import ModelRunner, StepLimits
from sampler_kernels.backends import Kernels, UnsupportedError, select_kernels
from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_kernels.rope_table import rope_table
from sampler_kernels.tiles import TableError
from sampler_specs.obstacles import attention_obstacle, mixer_obstacle
from sampler_specs.spec import ModelSpec

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# How torch says that a machine has no GPU, as opposed to one that it cannot use.
_NO_GPU = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No .* GPUs are available|stub library"
)

log = logging.getLogger(__name__)


@contextmanager
def explained() -> Iterator[None]:
    """Turns the failures that an operator can mend into StartupError."""
    try:
        yield
    except (UnsupportedError, TableError) as error:
        raise StartupError(str(error)) from error
    except torch.OutOfMemoryError as error:
        detail = ". ".join(str(error).split(". ")[:3])
        raise StartupError(
            f"too little memory; lower --kv-tokens or --max-step-tokens: {detail}"
        ) from error
    except RuntimeError as error:  # Some Tritons build a launcher for each kernel, at warm-up.
        if "C compiler" not in str(error):
            raise
        raise StartupError(f"Triton needs a C compiler, such as gcc: {error}") from error


@explained()
def load_runner(
    options: EngineOptions, checkpoint: Checkpoint, group: RankGroup, shard: Shard | None
) -> ModelRunner:
    device = group.device
    dtype = choose_dtype(options.dtype, device, checkpoint)
    limits = _step_limits(options, device, checkpoint)
    decoder = _new_decoder(options, checkpoint, device, dtype, limits.length, shard)
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    log.info("Rank %d computes on %s%s in %s", group.rank, device, card, dtype)
    if shard:  # Spare slots are timed too, and garbage can be slower than numbers.
        for stack in chain(*decoder.weights.expert_stacks()):
            stack.zero_()
    if options.random_weights:
        randomize(decoder.weights, checkpoint.spec, shard)
    else:
        decoder = _loaded(decoder, checkpoint, options.expert_dtype, quiet=group.rank > 0)
    weight_map = WeightMap(decoder.spec, decoder.weights, shard)
    limits = replace(limits, drafts=_most_drafts(options, decoder.kernels, device))
    return ModelRunner(decoder, weight_map, limits, group, options.cuda_graphs)


def _loaded(decoder: Decoder, checkpoint: Checkpoint, expert_dtype: str, quiet: bool) -> Decoder:
    """The decoder with the checkpoint's weights, which decide whether its head stays tied."""
    spec, weights = decoder.spec, decoder.weights
    if checkpoint.scheme and checkpoint.is_rounded_again_by(weights.expert_format):
        log.warning(
            "--expert-dtype %s rounds the checkpoint's %s experts again, so they can differ from "
            "the published values", expert_dtype, checkpoint.scheme.method,
        )  # fmt: skip
    tensors = checkpoint.tensors(weights.norm.dtype)
    if spec.tied and checkpoint.has_own_head(tensors):
        log.warning("The config ties lm_head to the embedding, but they differ, so both are served")
        spec = replace(spec, tied=False)
        weights = replace(weights, head=torch.empty_like(weights.embedding))
    checkpoint.load(tensors, WeightMap(spec, weights, decoder.shard), quiet)
    return replace(decoder, spec=spec, weights=weights)


def choose_device(name: str, select: bool = True) -> torch.device:
    """With `select`, a GPU also becomes this thread's current one."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name)):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name}")
    if name == "cpu":
        return torch.device("cpu")
    if cause := _why_no_gpu():
        if name != "auto":
            raise StartupError(f"--device {name} was asked for, but torch finds no GPU: {cause}")
        if not _NO_GPU.search(cause):
            raise StartupError(
                f"torch {torch.__version__} cannot use the GPU, and the CPU is used only with "
                f"--device cpu: {cause}"
            )
        if select:
            log.info("Using the CPU, since torch finds no GPU: %s", cause)
        return torch.device("cpu")
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise StartupError(f"{name} is needed, but torch finds {torch.cuda.device_count()} GPUs")
    if select:
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _why_no_gpu() -> str | None:
    """In one line, or None if there is a GPU."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
    causes = [str(each.message) for each in caught if "initialization" in str(each.message)]
    try:
        torch.cuda.init()  # torch warns of the cause only once, but raises it every time.
    except (AssertionError, RuntimeError) as error:
        causes.append(str(error))
    return next(iter(causes), "No CUDA GPUs are available").strip().partition("\n")[0]


def choose_dtype(name: str, device: torch.device, checkpoint: Checkpoint) -> torch.dtype:
    """`auto` is the checkpoint's dtype on a GPU, and float32 on a CPU, where that is fastest."""
    if name == "auto":
        stored: torch.dtype = checkpoint.config.dtype or torch.bfloat16
        return stored if device.type == "cuda" and stored in DTYPES.values() else torch.float32
    if name not in DTYPES:
        raise StartupError(f"--dtype must be auto or one of {', '.join(DTYPES)}, not {name}")
    return DTYPES[name]


def _step_limits(
    options: EngineOptions, device: torch.device, checkpoint: Checkpoint
) -> StepLimits:
    for name in ("max_model_len", "kv_tokens", "max_running", "max_step_tokens"):
        if (value := getattr(options, name)) is not None and value < 1:
            raise StartupError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    if not 0 < options.memory_fraction <= 1:
        raise StartupError(f"--memory-fraction must be in (0, 1], not {options.memory_fraction}")
    if not 0 <= (options.draft_tokens or 0) <= MAX_DRAFTS:
        raise StartupError(
            f"--draft-tokens must be auto or from 0 to {MAX_DRAFTS}, not {options.draft_tokens}"
        )
    rope = checkpoint.config.rope_parameters
    stretched = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 0)
    longest = max(checkpoint.spec.max_positions, int(stretched) * (rope["rope_type"] == "yarn"))
    length = options.max_model_len or longest
    if length > longest:
        raise StartupError(f"--max-model-len {length} exceeds the model's {longest} positions")
    # Every rank's experts take the rows of all owners, and need scratch memory for them.
    owners = options.expert_parallel if options.attention_parallel == "data" else 1
    usual = max((8192 + 512) // owners, 2048) if device.type == "cuda" else 1024
    rows = options.max_step_tokens or usual
    return StepLimits(rows=rows, draws=min(options.max_running, rows), length=length)


def _most_drafts(options: EngineOptions, kernels: Kernels, device: torch.device) -> int:
    """Further rows are nearly free only on a GPU, and in graphs."""
    if options.draft_tokens is None:
        graphs = options.cuda_graphs and device.type == "cuda" and kernels.capturable
        return AUTO_DRAFTS if graphs and kernels.attention.drafts else 0
    if options.draft_tokens and not kernels.attention.drafts:
        raise StartupError(
            f"--draft-tokens {options.draft_tokens} cannot be used with --attention-backend "
            f"{kernels.attention_name}, which does not take drafts"
        )
    return options.draft_tokens


def _new_decoder(
    options: EngineOptions,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    length: int,
    shard: Shard | None,
) -> Decoder:
    spec = checkpoint.spec
    if options.expert_dtype not in EXPERT_FORMATS:
        names = " or ".join(EXPERT_FORMATS)
        raise StartupError(f"--expert-dtype must be {names}, not {options.expert_dtype}")
    expert_format = format_named(options.expert_dtype)
    if expert_format.quantized and not spec.moe_layers:
        raise StartupError(f"--expert-dtype {options.expert_dtype} needs a model with experts")
    if obstacle := expert_format.obstacle(spec.hidden_size, spec.expert_size):
        raise StartupError(f"--expert-dtype {obstacle}")
    kernels = select_kernels(
        device, dtype, options.moe_backend, options.attention_backend,
        expert_extras=expert_format.quantized or spec.expert_extras,
        attention_extras=spec.attention_extras, latent=bool(spec.latent),
    )  # fmt: skip
    if kernels.attention_name == "triton" and (limit := attention_obstacle(spec)):
        raise StartupError(
            f"Triton attention takes {limit}; --attention-backend torch runs this model, but not "
            "bit-exactly"
        )
    if kernels.triton and (limit := mixer_obstacle(spec)):
        raise StartupError(
            f"the Triton kernels take {limit}; --moe-backend torch --attention-backend torch runs "
            "this model, but not bit-exactly"
        )
    room = _adapter_room(options, spec, kernels)
    outline = allocate_weights(spec, torch.device("meta"), dtype, shard, expert_format)
    needed, free = outline.nbytes, free_bytes(device)
    if needed > free:
        raise StartupError(
            f"too little memory: the weights take {needed / GIB:.1f} GiB in {dtype}, "
            f"and {device} has {free / GIB:.1f} GiB free"
        )
    if room and needed + (reserved := AdapterSlots(spec, outline, room, shard).nbytes) > free:
        raise StartupError(
            f"too little memory: room for adapters takes {reserved / GIB:.1f} GiB, and the weights "
            f"leave {(free - needed) / GIB:.1f} GiB; lower --max-adapters or --max-adapter-rank"
        )
    cos_sin = rope_table(checkpoint.config, spec.head_dim, length).to(dtype).to(device)
    weights = allocate_weights(spec, device, dtype, shard, expert_format)
    adapters = AdapterSlots(spec, weights, room, shard) if room else None
    return Decoder(spec, weights, kernels, cos_sin, shard, adapters)


def _adapter_room(options: EngineOptions, spec: ModelSpec, kernels: Kernels) -> AdapterRoom | None:
    room = AdapterRoom(options.max_adapters, options.max_adapter_rank, options.adapter_experts)
    if room.count < 0:
        raise StartupError(f"--max-adapters must be 0 or more, not {room.count}")
    if room.rank < 1:
        raise StartupError(f"--max-adapter-rank must be at least 1, not {room.rank}")
    if room.experts and not room.count:
        raise StartupError("--adapter-experts needs --max-adapters 1 or more")
    if room.experts and not spec.moe_layers:
        raise StartupError("--adapter-experts needs a model with experts")
    if room.experts and not kernels.moe.adapters:
        raise StartupError(
            f"--adapter-experts cannot be used with --moe-backend {kernels.moe_name}, which does "
            "not take adapters"
        )
    return room if room.count else None
