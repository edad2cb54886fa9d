"""An update changes every weight or none, and whatever came from the old weights dies with them."""

import random
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.checks import assert_follows, refused
from tests.servers import serve, wait_until
from tests.tiny import tiny_model
from tests.trainer_bridge.sync.cases import (
    FAMILY,
    ROUTER,
    WEIGHT,
    assert_identical,
    failing_halfway,
    finish,
    probe,
    stalled_sync,
    stalled_trainer,
)
from trainer_bridge import SamplerClient

STAGINGS = ["host", "kv_pool", "in_place"]


@pytest.mark.parametrize("staging", STAGINGS)
def test_a_sync_equals_a_fresh_server_and_empties_the_prefix_cache(client, b, staging):
    probe(client)
    assert probe(client).cached_tokens > 0
    before = client.status().weight_version

    version = client.sync_weights(b.model, staging=staging)

    rollout = probe(client)
    assert version == before + 1 == client.status().weight_version
    assert rollout.cached_tokens == 0
    assert set(rollout.versions) == {version}
    assert_identical(rollout, b.fresh)
    assert_follows(rollout, b.model)
    report = client.last_sync
    assert (report.version, report.transport, report.staging) == (version, "grpc", staging)
    assert report.weight_bytes == sum(weight.nbytes for weight in b.model.parameters())
    assert 0 < report.paused_seconds < report.seconds


def test_syncing_a_again_gives_the_start_up_result(client, a, b):
    for weights in a, a, b, a:
        client.sync_weights(weights.model)
        assert_identical(probe(client), weights.fresh)


def test_a_sync_can_be_given_its_version(client, b):
    assert client.sync_weights(b.model, version=700) == 700
    assert set(probe(client).versions) == {700}
    assert client.sync_weights(b.model) == 701
    assert client.sync_weights(b.model, version=0) == 0


@pytest.mark.parametrize("bucket_bytes", [1008, 4096, 100_000])
def test_any_order_and_any_bucket_size_work(client, b, bucket_bytes):
    pairs = list(load_file(b.folder / "model.safetensors").items())
    random.Random(bucket_bytes).shuffle(pairs)
    client.sync_weights(iter(pairs), bucket_bytes=bucket_bytes)
    assert_identical(probe(client), b.fresh)


def test_the_source_may_be_overwritten_as_soon_as_each_tensor_is_taken(client, b):
    def source():
        memory = torch.empty(50_000)
        for name, weight in b.model.state_dict().items():
            yield name, memory[: weight.numel()].view(weight.shape).copy_(weight)
            memory.fill_(torch.nan)

    client.sync_weights(source(), bucket_bytes=8192)
    assert_identical(probe(client), b.fresh)


def test_one_projection_of_one_expert_changes_in_either_layout(client, a, tmp_path):
    model = tiny_model(FAMILY)
    expert = int(a.fresh.routes[-1, 1, 0])
    model.model.layers[1].mlp.experts.gate_up_proj.data[expert, 32:] *= -3  # Its up_proj.
    model.save_pretrained(tmp_path)
    per_expert = load_file(tmp_path / "model.safetensors")
    assert f"model.layers.1.mlp.experts.{expert}.up_proj.weight" in per_expert

    with serve(tmp_path, "--kv-tokens", 4096) as server, SamplerClient(server.address) as other:
        fresh = probe(other)

    assert fresh.logprobs[-1] != a.fresh.logprobs[-1]
    for source in model, per_expert:
        client.sync_weights(a.model)
        client.sync_weights(source)
        assert_identical(probe(client), fresh)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (WEIGHT, None, WEIGHT),
        (WEIGHT, torch.zeros(64, 128), rf"{WEIGHT} has shape \[64, 128\], not \[128, 64\]"),
        (WEIGHT.replace("proj", "prj"), torch.zeros(128, 64), "q_prj"),
        (
            "model.layers.0.mlp.experts.3.up_proj.weight",
            torch.zeros(32, 64),
            "layers.0.mlp.experts",
        ),
    ],
    ids=["missing", "transposed", "misspelt", "covered twice"],
)
def test_a_bad_tensor_is_named_and_a_keeps_serving(client, a, b, name, tensor, cause, lazy):
    state = {key: w for key, w in {**b.model.state_dict(), name: tensor}.items() if w is not None}
    version = client.status().weight_version
    # Even in place, since a source that is known in advance is checked before the first write.
    source, staging = (iter(state.items()), "auto") if lazy else (state, "in_place")
    with refused("INVALID_ARGUMENT", cause):
        client.sync_weights(source, staging=staging, bucket_bytes=16384)
    assert client.status().weight_version == version
    assert_identical(probe(client), a.fresh)


@pytest.mark.parametrize("staging", STAGINGS)
def test_half_an_update_never_serves_and_a_resend_recovers(client, a, b, staging):
    pairs = list(b.model.state_dict().items())
    with refused("INVALID_ARGUMENT", pairs[12][0]):
        source = iter([*pairs[:12], (pairs[12][0], torch.zeros(3))])
        client.sync_weights(source, staging=staging, bucket_bytes=16384)

    if staging == "in_place":
        assert client.status().state == "needs_weights"
        with refused("FAILED_PRECONDITION", "an update failed"):
            probe(client)
    else:
        assert_identical(probe(client), a.fresh)
    client.sync_weights(b.model)
    assert_identical(probe(client), b.fresh)


def test_the_sources_own_error_reaches_the_caller_after_the_rollback(client, a, b):
    with pytest.raises(OSError, match="the source broke"):
        client.sync_weights(failing_halfway(b.model), staging="kv_pool", bucket_bytes=16384)
    assert_identical(probe(client), a.fresh)


def test_a_killed_trainer_leaves_a_serving(server, client, a, b):
    with stalled_trainer(server.address, b.folder, staging="kv_pool") as trainer:
        assert client.status().state == "updating"
        trainer.kill()
        assert_identical(probe(client), a.fresh)
    client.sync_weights(b.model, timeout=30)  # Well within the dead trainer's lease.
    assert_identical(probe(client), b.fresh)


def test_a_killed_sampler_fails_the_sync(a, b):
    with serve(a.folder, "--kv-tokens", 4096) as server, SamplerClient(server.address) as client:
        with stalled_sync(client, b.model) as sync:
            server.process.kill()
            server.process.wait()
        with refused("UNAVAILABLE"):
            sync.result(30)


def test_a_suspended_trainer_loses_its_lease_and_is_refused(server, client, a, b):
    with stalled_trainer(server.address, a.folder, staging="kv_pool", lease=3) as trainer:
        trainer.send_signal(signal.SIGSTOP)
        version = client.sync_weights(b.model, timeout=30)
        trainer.send_signal(signal.SIGCONT)
        output = finish(trainer)
    assert "lease expired" in output
    assert client.status().weight_version == version
    assert_identical(probe(client), b.fresh)


def test_a_sync_gives_up_at_its_timeout(server, client, a, b):
    with (
        SamplerClient(server.address) as other,
        stalled_sync(other, a.model),
        refused("DEADLINE_EXCEEDED"),
    ):
        client.sync_weights(b.model, timeout=0.3)
    wait_until(lambda: client.status().state == "serving")
    assert_identical(probe(client), a.fresh)


def test_tied_weights_may_come_under_either_name_but_must_agree(tied):
    client, weights = tied
    state = weights.model.state_dict()
    for dropped in None, "lm_head.weight", "model.embed_tokens.weight":
        client.sync_weights(tiny_model("granitemoe", seed=1))
        client.sync_weights({k: v for k, v in state.items() if k != dropped}, bucket_bytes=4096)
        assert_identical(probe(client), weights.fresh)

    cached = probe(client)  # In bfloat16 on a CPU, a cache hit can flip a rounding.
    head = state["lm_head.weight"].clone()
    head[-1, -1] += 1
    with refused("INVALID_ARGUMENT", "lm_head.weight differs from model.embed_tokens.weight"):
        client.sync_weights({**state, "lm_head.weight": head})
    assert_identical(probe(client), cached)


def test_a_stage_without_room_is_refused(tied):
    client, weights = tied
    for staging in "kv_pool", "gpu":
        with refused("RESOURCE_EXHAUSTED", f"'{staging}' has no room for"):
            client.sync_weights(weights.model, staging=staging)
    assert client.status().state == "serving"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "later"}, "mode must be one of"),
        ({"trasport": "grpc"}, "no option 'trasport'"),
        ({"transport": "ipc"}, "not on a GPU; use 'grpc'"),
        ({"transport": "nccl", "delta": True}, "delta mode travels over 'grpc'"),
        ({"bucket_bytes": 0}, "bucket_bytes must be"),
        ({"version": -1}, "version must be"),
        ({"version": 2**63}, "version must be"),
        ({"lease": float("nan")}, "lease must be"),
        ({"lease": 1e6}, "lease must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_options_are_named(client, a, b, options, cause):
    with refused("INVALID_ARGUMENT", cause):
        client.sync_weights(b.model, **{"staging": "in_place", **options})
    assert_identical(probe(client), a.fresh)


@pytest.mark.parametrize(
    ("staging", "lazy"), [("host", False), ("kv_pool", True), ("in_place", False)]
)
@pytest.mark.parametrize(
    ("name", "value"),
    [(WEIGHT, torch.nan), (ROUTER, -torch.inf), ("lm_head.weight", torch.inf)],
)
def test_a_value_that_is_not_finite_is_named_and_a_keeps_serving(
    client, a, b, name, value, staging, lazy
):
    state = b.model.state_dict()
    state[name] = state[name].clone()
    state[name][-1, -1] = value
    with refused("INVALID_ARGUMENT", f"{name} holds NaN or infinity"):
        source = iter(state.items()) if lazy else state
        client.sync_weights(source, staging=staging, bucket_bytes=20_000)
    assert_identical(probe(client), a.fresh)


def test_large_finite_values_are_taken_unless_the_samplers_dtype_overflows(client, b, tied):
    state = b.model.state_dict() | {WEIGHT: torch.full((128, 64), 3e38)}
    version = client.status().weight_version
    assert client.sync_weights(iter(state.items())) == version + 1  # Though their sum overflows.

    narrow, weights = tied
    name = "model.norm.weight"
    state = weights.model.state_dict() | {name: torch.full((64,), torch.finfo().max)}
    for source, staging in (state, "in_place"), (iter(state.items()), "auto"):
        with refused("INVALID_ARGUMENT", f"{name} holds NaN or infinity as torch.bfloat16"):
            narrow.sync_weights(source, staging=staging)
