"""Whatever holds the weights, the sampler ends up with what the trainer's forward pass uses."""

import ast
import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

from tests.checks import assert_follows, refused
from tests.processes import run_ranks
from tests.trainer_bridge.sync.cases import PROMPT, ROUTER, WEIGHT, assert_identical, probe
from tests.trainer_bridge.sync.sharded_trainer import with_adapter, with_dora
from trainer_bridge import sync_every


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


def each_layer(wrap):
    def wrap_layers(model):
        layers = model.model.layers
        for index, layer in enumerate(layers):
            layers[index] = wrap(layer)
        return model

    return wrap_layers


@pytest.mark.parametrize(
    "wrappers",
    [
        [DistributedDataParallel],
        [compiled],
        [each_layer(compiled)],
        [each_layer(checkpoint_wrapper)],
        [each_layer(checkpoint_wrapper), each_layer(compiled), DistributedDataParallel, compiled],
    ],
    ids=["ddp", "compiled", "compiled layers", "checkpointed layers", "nested"],
)
def test_wrappers_are_seen_through(client, a, b, wrappers, process_group):
    model = copy.deepcopy(b.model)
    for wrap in wrappers:
        model = wrap(model)
    for source in model, model.state_dict(), model.named_parameters():
        client.sync_weights(a.model)
        client.sync_weights(source)
        assert_identical(probe(client), b.fresh)


def test_weights_held_as_buffers_or_strided_views_are_sent(client, b):
    model = copy.deepcopy(b.model)
    router = model.get_submodule(ROUTER.removesuffix(".weight"))
    strided = router.weight.data.T.contiguous().T
    del router.weight
    router.register_buffer("weight", strided)
    client.sync_weights(model)
    assert_identical(probe(client), b.fresh)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({f"module.{WEIGHT}": torch.zeros(128, 64)}, f"{WEIGHT} and module.{WEIGHT} both name"),
        ({WEIGHT: torch.zeros(128, 64, device="meta")}, f"{WEIGHT} is on the meta device"),
        ({WEIGHT: torch.zeros(128, 64, dtype=torch.int8)}, f"{WEIGHT} has dtype torch.int8"),
        ({WEIGHT: np.zeros((128, 64))}, f"{WEIGHT}', ndarray"),
        ({"x.lora_A.default.weight": torch.zeros(1)}, "pass the PEFT model itself"),
    ],
)
def test_tensors_that_cannot_be_sent_are_named(client, b, extra, cause):
    with refused("INVALID_ARGUMENT", cause):
        client.sync_weights({**b.model.state_dict(), **extra})


def test_sources_of_the_wrong_kind_are_refused(client, b):
    for source, cause in [
        ("path/to/model", "must be a module"),
        (b.model.parameters(), r"expected a \(name, tensor\) pair, not Parameter"),
        (iter([]), "holds no tensors"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            client.sync_weights(source)


def test_float32_masters_are_narrowed_before_they_are_sent(tied):
    client, weights = tied
    for source in weights.model, load_file(weights.folder / "model.safetensors"):
        client.sync_weights(source)
        assert_identical(probe(client), weights.fresh)
    assert client.last_sync.sent_bytes < 0.52 * sum(w.nbytes for w in weights.model.parameters())


def test_routers_keep_differences_below_bf16_resolution(tied):
    client, weights = tied
    model = copy.deepcopy(weights.model)
    router = model.model.layers[0].block_sparse_moe.router.weight
    row = router.data[0].bfloat16().float()
    router.data[:] = row * (1 + torch.arange(8)[:, None] * 2.0**-13)
    assert (router.bfloat16() == row).all()
    client.sync_weights(model)

    # Every logit is a multiple of the first, so its sign alone decides the top three.
    chosen = np.sort(client.score([PROMPT])[0].routes[:, 0])
    assert {tuple(experts) for experts in chosen.tolist()} == {(0, 1, 2), (5, 6, 7)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["embed_tokens", "v_proj"], "target_parameters": ["mlp.gate.weight"]},
        {"use_rslora": True, "modules_to_save": ["lm_head"]},
    ],
    ids=["attention and experts", "embedding and router", "fully trained head"],
)
def test_lora_is_merged_without_touching_the_trainer(client, b, options, process_group):
    model = with_adapter(copy.deepcopy(b.model), **options)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 2
    before = copy.deepcopy(model.state_dict())

    client.sync_weights(compiled(DistributedDataParallel(model)))

    rollout = probe(client)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert_follows(rollout, copy.deepcopy(model).merge_and_unload())
    assert np.abs(rollout.logprobs - b.fresh.logprobs).max() > 0.05
    with model.disable_adapter():
        client.sync_weights(model)
    assert_identical(probe(client), b.fresh)


def test_two_fsdp2_ranks_sync_together_or_fail_together(server, client, b, tmp_path):
    version = client.status().weight_version
    command = "tests.trainer_bridge.sync.sharded_trainer", server.address
    outputs = [output.splitlines() for output in run_ranks(2, *command, tmp_path / "store")]
    first, second = ([line[2:] for line in out if line.startswith("> ")] for out in outputs)

    alone, missing, plain, adapted, _ = first
    assert "every rank must call sync_weights, but only 1 of 2 did" in alone
    assert WEIGHT in missing
    assert second == [missing, *(f"{version + i} " for i in (1, 2, 3))]
    assert ast.literal_eval(plain.removeprefix(f"{version + 1} ")) == b.fresh.logprobs.tolist()
    assert_follows(probe(client), with_dora(copy.deepcopy(b.model)).merge_and_unload())
    client.sync_weights(with_adapter(copy.deepcopy(b.model)).merge_and_unload())
    adapted = ast.literal_eval(adapted.removeprefix(f"{version + 2} "))
    assert adapted == pytest.approx(probe(client).logprobs.tolist(), abs=1e-4)


def test_the_hook_syncs_after_every_nth_real_step(client, b):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = copy.deepcopy(b.model)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    start, ids, versions = client.status().weight_version, torch.tensor([PROMPT[:8]]), []

    def train(batches):
        for _ in range(batches):
            with accelerator.accumulate(model):
                accelerator.backward(model(ids, labels=ids).loss)
                optimizer.step()
                optimizer.zero_grad()
            versions.append(client.status().weight_version - start)

    try:
        hook = sync_every(2, client=client, model=model, optimizer=optimizer, staging="kv_pool")
        train(8)
        assert versions == [0, 0, 0, 1, 1, 1, 1, 2]
        assert client.last_sync.staging == "kv_pool"
        assert_follows(probe(client), model)
        hook.remove()
        train(4)
        assert versions[-1] == 2
    finally:
        accelerator.state._reset_state(True)
        accelerator.gradient_state._reset_state()
