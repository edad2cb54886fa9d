"""Quantized releases load to the values that transformers dequantizes them to."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from sampler.errors import StartupError
from sampler.gateway.folders import read_weights
from sampler.model.checkpoint import Checkpoint
from sampler.model.weights import allocate_weights
from sampler_kernels.formats.mxfp4 import MXFP4
from sampler_specs.computation import describe_computation
from tests.checks import refused
from tests.engines import random_tokens, start_engine
from tests.model.test_checkpoint import FP8, UP, assert_serves, edit_json
from tests.model.test_folders import EXPERTS, assert_serves_adapter, scores
from tests.servers import serve
from tests.tiny import FAMILIES, reference, save_tiny, sizes_for, tiny_config
from tests.trainer_bridge.exact.cases import assert_close, exact, random_batch, stock
from tests.trainer_bridge.exact.test_bits import serve_exactly, train_and_compare
from tests.trainer_bridge.sync.test_adapters import ATTENTION, trained
from trainer_bridge import SamplerClient, make_exact

SLOW = pytest.mark.slow
NO_FP8 = "granitemoe", "gpt_oss", "llama4_text"
"""Their experts are stacked on disk, which `save_fp8` does not quantize."""
BLOCKS = "model.layers.0.mlp.experts.down_proj_blocks"


def rewrite(folder, tensors, **settings):
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    if settings:
        edit_json(folder / "config.json", quantization_config=settings)


def save_fp8(folder, family="qwen3_moe", block=(16, 8), scales=torch.float32, **overrides):
    """In the layout of Qwen3's releases, with random codes and scales."""
    save_tiny(folder, family, **{"intermediate_size": 96} | overrides)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in list(tensors.items()):
        if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            tensors[name] = (weight * 400).clamp(-448, 448).to(torch.float8_e4m3fn)
            factors = (torch.rand(grid, generator=generator) + 0.5) / 400
            if scales == torch.uint8:
                factors = factors.to(torch.float8_e8m0fnu).view(scales)
            tensors[f"{name}_scale_inv"] = factors.to(scales)
    rewrite(folder, tensors, **FP8, activation_scheme="dynamic", weight_block_size=list(block))
    return tensors


def save_mxfp4(folder):
    """In the layout of gpt-oss's releases, with random codes and scales."""
    save_tiny(folder, "gpt_oss", intermediate_size=96)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    options = {"generator": generator, "dtype": torch.uint8}
    for name in [name for name in tensors if name.endswith(tuple(EXPERTS))]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(118, 124, grid, **options)
    rewrite(folder, tensors, quant_method="mxfp4")
    return tensors


SAVERS = {"fp8": save_fp8, "mxfp4": save_mxfp4}


def dequantize(folder, method, dtype=torch.float32):
    settings = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}[method](dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=settings)
    return model.eval()


def assert_same_weights(folder, model, dtype):
    """The bytes in the sampler are those that transformers' tensors would put there."""
    with start_engine(folder, dtype=dtype) as engine:
        weights = engine.runner.decoder.weights.tensors()
        loaded = [weight.clone() for weight in weights]
        for name, tensor in model.state_dict().items():
            engine.call(lambda n=name, t=tensor: engine.runner.weight_map.write(n, t))
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


@pytest.mark.parametrize("method", SAVERS)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
def test_weights_equal_those_that_transformers_dequantizes(method, dtype, tmp_path):
    SAVERS[method](tmp_path)
    model = dequantize(tmp_path, method, getattr(torch, dtype))
    for name, router in model.named_parameters():  # The sampler keeps these as they are stored.
        if ".gate." in name or ".router." in name:
            router.data = load_file(tmp_path / "model.safetensors")[name]
    assert_same_weights(tmp_path, model, dtype)


@SLOW
@pytest.mark.parametrize(
    "options",
    [
        *({"family": family} for family in FAMILIES if family not in NO_FP8),
        *({"scales": dtype} for dtype in (torch.bfloat16, torch.float8_e8m0fnu, torch.uint8)),
        {"block": (128, 128)},
    ],
    ids=str,
)
def test_fp8_of_other_families_and_scales_is_served(options, tmp_path):
    save_fp8(tmp_path, **options)
    assert_serves(tmp_path, dequantize(tmp_path, "fp8"))


@SLOW
def test_fp8_with_one_scale_for_each_tensor_and_static_activations_is_served(tmp_path):
    tensors = save_fp8(tmp_path, "llama", block=(128, 128))
    for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
        tensors[name] = tensors[name].squeeze()
        tensors[name.replace("weight_scale_inv", "activation_scale")] = torch.tensor(0.1)
    rewrite(tmp_path, tensors, **FP8, activation_scheme="static", weight_block_size=None)
    assert_serves(tmp_path, dequantize(tmp_path, "fp8"))


def test_partial_blocks_and_stacked_experts_take_their_own_scales(tmp_path):
    tensors = save_fp8(tmp_path, block=(24, 48))
    down = "model.layers.0.mlp.experts.down_proj"
    for suffix in "", "_scale_inv":
        names = (down.replace("down_proj", f"{e}.down_proj.weight{suffix}") for e in range(8))
        tensors[down + suffix] = torch.stack([tensors.pop(name) for name in names])
    rewrite(tmp_path, tensors)
    loaded = Checkpoint(str(tmp_path)).tensors(torch.float32)
    for name in UP, down:
        rows, columns = (torch.arange(size) for size in tensors[name].shape[-2:])
        factors = tensors[f"{name}_scale_inv"][..., rows[:, None] // 24, columns // 48]
        assert torch.equal(loaded[name].load(), tensors[name].float() * factors)


@SLOW
@pytest.mark.parametrize("method", SAVERS)
@pytest.mark.parametrize("flags", [(), ("--expert-parallel", 2, "--expert-dtype", "fp8")])
def test_a_sync_of_the_dequantized_model_is_accepted_and_changes_nothing(method, flags, tmp_path):
    SAVERS[method](tmp_path)
    served = describe_computation(Checkpoint(str(tmp_path)).config)
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        loaded = scores(client)
        client.sync_weights(dequantize(tmp_path, method))
        np.testing.assert_array_equal(scores(client), loaded)
        with refused("INVALID_ARGUMENT", "dequantize it first"):
            client.sync_weights(read_weights(str(tmp_path), tmp_path, served))
        assert (f"rounds the checkpoint's {method} experts again" in server.log) == bool(flags)


@SLOW
@pytest.mark.parametrize("method", SAVERS)
def test_a_dequantized_model_can_be_made_exact_adapted_and_saved(method, tmp_path):
    SAVERS[method](base := tmp_path / "base")
    model = dequantize(base, method)
    batch = random_batch(model)
    expected = stock(model, batch)
    with make_exact(model, dtype=torch.float32, backend="torch"):
        assert_close(exact(model, batch), expected)
    adapted = trained(model, LoraConfig(target_parameters=EXPERTS, **ATTENTION))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_serves_adapter(tmp_path / "adapter", adapted)
    model.save_pretrained(tmp_path / "saved")
    assert_serves(tmp_path / "saved", model)
    edit_json(tmp_path / "saved/config.json", quantization_config={"quant_method": method})
    assert_serves(tmp_path / "saved", model)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
def test_mxfp4_experts_hold_the_published_values_without_a_warning(dtype, tmp_path, caplog):
    tensors = save_mxfp4(tmp_path)
    tensors[BLOCKS][0] &= 0x99  # Blocks whose largest code is 0.5,
    tensors[BLOCKS][1] &= 0x88  # and blocks of zeros with either sign.
    rewrite(tmp_path, tensors)
    published = dequantize(tmp_path, "mxfp4", getattr(torch, dtype)).state_dict()
    with start_engine(tmp_path, dtype=dtype, expert_dtype="mxfp4") as engine:
        assert engine.status().expert_dtype == "mxfp4"
        for name in BLOCKS.removesuffix("_blocks"), "model.layers.1.mlp.experts.gate_up_proj":
            [(_, stored, form)] = engine.runner.weight_map.pieces(name)
            assert torch.equal(form.load(stored), published[name].flatten().view(torch.uint8))
    assert "experts again" not in caplog.text


@SLOW
@pytest.mark.parametrize("two", ["--expert-parallel", "--replicas"])
def test_mxfp4_experts_serve_the_published_model_with_drafts_and_after_its_sync(two, tmp_path):
    save_mxfp4(tmp_path)
    model, prompt = dequantize(tmp_path, "mxfp4"), random_tokens(5) * 8
    flags = two, 2, "--expert-dtype", "mxfp4", "--draft-tokens", 3, "--kv-tokens", 1024
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        [[rollout]] = client.generate([prompt], max_new_tokens=48, temperature=0, ignore_eos=True)
        expected = reference(model, tokens := prompt + rollout.token_ids)
        assert rollout.token_ids == expected.logits[-49:-1].argmax(-1).tolist()
        np.testing.assert_allclose(rollout.logprobs, expected.logprobs[-48:], atol=1e-3)
        assert client.status().drafted_tokens > 0

        [loaded] = client.score([tokens])
        client.sync_weights(model, bucket_bytes=20_016)
        np.testing.assert_array_equal(client.score([tokens])[0].logprobs, loaded.logprobs)
        assert "experts again" not in server.log


@SLOW
def test_mxfp4_experts_have_no_gap_in_exact_mode(interpreter, tmp_path):
    model = save_tiny(tmp_path, "gpt_oss", **sizes_for("mxfp4"))
    flags = "--dtype", "float16", "--expert-dtype", "mxfp4", "--kv-tokens", 512
    with serve_exactly(tmp_path, model, *flags) as client:
        prompts = [random_tokens(4)]
        train_and_compare(client, model, prompts, ["left"], max_new_tokens=2, temperature=1)


@pytest.mark.parametrize(
    ("method", "adapted", "warns"),
    [("fp8", None, True), ("mxfp4", [], False), ("mxfp4", EXPERTS, True)],
)
def test_mxfp4_warns_of_experts_that_it_has_to_round(method, adapted, warns, tmp_path, caplog):
    SAVERS[method](folder := tmp_path / "base")
    if adapted is not None:
        model = dequantize(folder, method)
        model = trained(model, LoraConfig(target_parameters=adapted, **ATTENTION))
        model.save_pretrained(folder := tmp_path / "adapter")
    with start_engine(folder, expert_dtype="mxfp4"):
        assert (f"rounds the checkpoint's {method} experts again" in caplog.text) == warns


def test_mxfp4_is_refused_for_rows_that_are_not_whole_blocks(tmp_path):
    tiny_config("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"mxfp4 needs .* multiples of 32, not 64 and 48"):
        start_engine(tmp_path, random_weights=True, expert_dtype="mxfp4")


def test_gpt_oss_120b_in_mxfp4_has_the_documented_size():
    spec = Checkpoint(str(Path(__file__).parents[2] / "benchmarks/models/gpt-oss-120b")).spec
    weights = allocate_weights(spec, torch.device("meta"), torch.bfloat16, None, MXFP4)
    assert round(weights.nbytes / 2**30, 1) == 61.0


@pytest.mark.parametrize(
    ("method", "edit", "cause"),
    [
        ("fp8", lambda t: t.pop(f"{UP}_scale_inv"), f"{UP} is quantized .* no fp8 scales"),
        ("fp8", lambda t: t.update({f"{UP}_scale_inv": torch.ones(2, 4)}), r"need \[2, 8\]"),
        ("fp8", lambda t: t.update({UP: t[UP].view(torch.int8)}), "but is torch.int8"),
        ("mxfp4", lambda t: t.pop(BLOCKS), "missing tensors: .*down_proj$"),
        ("mxfp4", lambda t: t.update({BLOCKS: t[BLOCKS][..., :8]}), f"{BLOCKS} is not MXFP4"),
    ],
)
def test_a_weight_that_does_not_fit_its_scales_is_named(method, edit, cause, tmp_path):
    tensors = SAVERS[method](tmp_path)
    edit(tensors)
    rewrite(tmp_path, tensors)
    with pytest.raises(StartupError, match=cause):
        start_engine(tmp_path)
