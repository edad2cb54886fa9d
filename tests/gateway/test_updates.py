"""Weight updates from folders and over gloo. transformers says whose weights drew a rollout."""

import json
import shutil
from contextlib import closing

import pytest
import torch

from tests.gateway.cases import (
    LOOPBACK,
    PROMPT,
    accepted,
    assert_close,
    chat_model,
    finish,
    gateway,
    stalled_trainer,
)
from tests.gateway.sglang_trainer import Trainer, buckets
from tests.tiny import reference

pytest.importorskip("fastapi")

PROBE = {
    "input_ids": PROMPT,
    "return_logprob": True,
    "sampling_params": {"max_new_tokens": 3, "ignore_eos": True},
}


@pytest.fixture(scope="module")
def new_model():
    return chat_model(seed=1)


@pytest.fixture(scope="module")
def new_folder(folder, new_model):
    new_model.save_pretrained(folder.parent / "step_1")
    return folder.parent / "step_1"


@pytest.fixture(autouse=True)
def restored(shared, model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    shared.http.request("/continue_generation")
    shared.client.sync_weights(model)


def assert_drawn_by(result, model):
    logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
    assert_close(logprobs, reference(model, [*PROMPT, *tokens]).logprobs[len(PROMPT) - 1 :])
    return result["meta_info"]["weight_version"]


def assert_serves(served, model):
    """Returns the version that HTTP clients are told."""
    return assert_drawn_by(served.http.post("/generate", **PROBE), model)


def test_prime_rls_update_changes_the_weights_under_a_kept_request(
    served, folder, model, new_model
):
    """Its folders have shards and an index, but no config."""
    new_model.save_pretrained(shards := folder.parent / "broadcast", max_shard_size="200KB")
    (shards / "config.json").unlink()
    body = PROBE | {"sampling_params": {"max_new_tokens": 8000, "ignore_eos": True}}
    with served.generating("/generate", body) as connection:
        served.http.post("/pause?mode=keep&clear_cache=false")
        served.http.post("/update_weights", weight_dir=str(shards))
        served.resume_briefly()
        info = accepted(finish(connection))["meta_info"]
    logprobs, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
    old, new = (
        reference(m, [*PROMPT, *tokens]).logprobs[-len(tokens) :] for m in (model, new_model)
    )
    switch = (abs(old - logprobs) > 1e-4).argmax()
    assert switch >= 6
    assert_close(logprobs, [*old[:switch], *new[switch:]])


@pytest.mark.parametrize(("label", "number"), [("41", 41), ("step-b", None)])
def test_an_update_from_disk_takes_the_trainers_version(
    served, new_folder, new_model, label, number
):
    before = served.client.status().weight_version
    served.http.post("/update_weights_from_disk", model_path=str(new_folder), weight_version=label)
    assert assert_serves(served, new_model) == label
    assert served.http.get("/model_info")["weight_version"] == label
    assert served.client.status().weight_version == (number or before + 1)


def test_after_a_deep_sleep_an_update_brings_the_weights_back(served, new_folder, new_model):
    for path in "/sleep?level=2", "/wake_up?tags=weights":
        served.http.post(path)
    served.http.post("/update_weights", weight_dir=str(new_folder))
    served.http.post("/wake_up?tags=kv_cache")
    assert_serves(served, new_model)


def test_nothing_outside_the_root_is_read(served, new_folder, model, tmp_path):
    root, outside = new_folder.parent, shutil.copytree(new_folder, tmp_path / "outside")
    (root / "linked").symlink_to(outside)
    paths = [outside, tmp_path / "absent", root / "linked", f"{root}/../{tmp_path.name}/outside"]
    for name in "model.safetensors", "config.json":
        paths.append(copy := shutil.copytree(new_folder, root / f"linked-{name}"))
        (copy / name).unlink()
        (copy / name).symlink_to(outside / name)
    paths.append(indexed := root / "indexed")
    indexed.mkdir()
    index = {"weight_map": {"lm_head.weight": str(outside / "model.safetensors")}}
    (indexed / "model.safetensors.index.json").write_text(json.dumps(index))
    for path in paths:
        assert "outside" in served.http.refusal("/update_weights", weight_dir=str(path))["message"]
    assert_serves(served, model)


def test_a_bad_folder_is_refused_with_its_fault(served, new_folder, model):
    def refusal(path):
        return served.http.refusal("/update_weights_from_disk", model_path=str(path))["message"]

    assert "no such folder" in refusal(new_folder / "absent")
    assert "null byte" in refusal(f"{new_folder}\0")
    bad = shutil.copytree(new_folder, new_folder.parent / "bad")
    config = json.loads((bad / "config.json").read_text())
    (bad / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert "rms_norm_eps is 0.5 in the model" in refusal(bad)
    (bad / "config.json").unlink()
    (bad / "model.safetensors").write_bytes((new_folder / "model.safetensors").read_bytes()[:-9])
    assert f"cannot read {bad}" in refusal(bad)
    (bad / "model.safetensors").rename(bad / "pytorch_model.bin")
    assert "must be safetensors" in refusal(bad)
    assert_serves(served, model)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gASV"]}),
        ("/update_weights", {"update_info": {"names": []}}),
        ("/init_weight_transfer_engine", {"init_info": {}}),
        ("/collective_rpc", {"method": "reload_weights"}),
    ],
)
def test_routes_that_need_a_pickle_name_the_alternative(served, path, fields):
    assert "/update_weights_from_distributed" in served.http.refusal(path, **fields)["message"]


def test_a_trainers_many_calls_are_one_transaction(served, new_folder, model, new_model):
    with stalled_trainer(served, new_folder, "77", "between") as trainer:
        held = served.http.start("/generate", PROBE)
        assert_close(served.client.score([PROMPT])[0].logprobs, reference(model, PROMPT).logprobs)
        print(file=trainer.stdin, flush=True)
        assert assert_drawn_by(accepted(finish(held)), new_model) == "77"
        assert trainer.wait(60) == 0
    assert served.client.status().weight_version == 77


@pytest.mark.parametrize("moment", ["between", "within"])
def test_a_trainer_that_is_killed_leaves_the_old_version_serving(served, new_folder, model, moment):
    version = assert_serves(served, model)
    with stalled_trainer(served, new_folder, "78", moment) as trainer:
        held = served.http.start("/generate", PROBE)
        trainer.kill()
        assert assert_drawn_by(accepted(finish(held)), model) == version
    assert "rolled back" in served.http.refusal("/continue_generation", 409)["message"]


def test_a_restarted_trainer_replaces_one_that_hangs(served, folder, new_folder, new_model):
    with stalled_trainer(served, folder, "79", "within"), closing(Trainer(served.http)) as trainer:
        served.http.post("/pause_generation")
        for bucket in buckets(new_folder):
            accepted(trainer.send(bucket, weight_version="80"))
        served.http.post("/continue_generation")
    assert assert_serves(served, new_model) == "80"


def test_two_groups_make_one_update_between_begin_and_end(served, new_folder, model, new_model):
    """As miles sends it, from two pipeline stages."""
    http = served.http
    with closing(Trainer(http)) as first, closing(Trainer(http, name="trainer-pp_1")) as second:
        http.post("/begin_weight_update", selector="all")
        for trainer, bucket in zip([first, second] * 2, buckets(new_folder), strict=True):
            accepted(trainer.send(bucket, selector="all"))
        http.post("/update_weight_version", new_version="5b", abort_all_requests=False)
        assert assert_serves(served, model) != "5b"
        http.refusal("/update_weights", 409, weight_dir=str(new_folder))
        http.post("/end_weight_update")
    assert assert_serves(served, new_model) == "5b"


def test_a_faulty_update_is_rolled_back_and_the_group_can_try_again(
    served, new_folder, model, new_model
):
    http, [pairs] = served.http, buckets(new_folder, 1)
    (name, tensor), *rest = pairs
    with closing(Trainer(http)) as trainer:
        for faulty in rest, [(name, tensor * torch.nan), *rest], [(name, tensor[1:]), *rest]:
            http.post("/pause_generation")
            trainer.send(faulty)
            assert name in http.request("/continue_generation").json["error"]["message"]
            assert_serves(served, model)
        assert "must be a whole update" in trainer.send(rest).json["error"]["message"]
        accepted(trainer.send(pairs))
    assert_serves(served, new_model)


def test_a_refused_call_does_not_leave_its_trainer_broadcasting(served, new_folder, model):
    with closing(Trainer(served.http)) as trainer, pytest.raises(RuntimeError, match="Connection"):
        trainer.send(buckets(new_folder)[0], load_format="flattened_bucket")
    assert "load_format is not supported" in served.server.log
    assert_serves(served, model)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--replicas", 2), ("--expert-parallel", 2)], ids=str)
def test_fleets_and_ranks_are_served_and_updated_alike(folder, new_folder, model, new_model, flags):
    with gateway(folder, *flags, "--weights-root", folder.parent, env=LOOPBACK) as served:
        with stalled_trainer(served, new_folder, "3", "between") as trainer:
            held = [served.http.start("/generate", PROBE) for _ in range(6)]
            print(file=trainer.stdin, flush=True)
            assert {assert_drawn_by(accepted(finish(each)), new_model) for each in held} == {"3"}
        served.http.post("/update_weights", weight_dir=str(folder))
        assert assert_serves(served, model) == "4"
