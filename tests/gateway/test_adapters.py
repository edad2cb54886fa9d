"""Adapters over HTTP, from folders that PEFT has saved. PEFT says which one drew a rollout."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.gateway.cases import CHAT, PROMPT, accepted, assert_close, finish
from tests.lora import adapted
from tests.servers import wait_until
from tests.tiny import reference

pytest.importorskip("fastapi")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on completions.

SHORT = {"max_new_tokens": 4, "ignore_eos": True}
ENDLESS = SHORT | {"max_new_tokens": 8000}


@pytest.fixture(scope="module")
def root(folder):
    return folder.parent


@pytest.fixture(scope="module")
def policies(root, model):
    """Each is saved under its name."""
    patterns = {"rank_pattern": {"q_proj": 8}, "alpha_pattern": {"o_proj": 1}}
    policies = {
        "linear": adapted(model, 1, **patterns),
        "experts": adapted(model, 2, experts=True, use_rslora=True),
    }
    for name, policy in policies.items():
        policy.save_pretrained(root / name)
    return policies


@pytest.fixture(autouse=True)
def loaded(served, root, policies):
    """Through vLLM's route, and through SGLang's."""
    body = {"lora_name": "linear", "lora_path": str(root / "linear"), "load_inplace": False}
    reply = served.http.request("/v1/load_lora_adapter", body)
    assert reply.status == 200, reply.text
    assert load(served, "experts", root / "experts", pinned=True)["success"]
    yield
    served.http.post("/resume")
    for name in served.client.status().adapters:
        served.client.drop_adapter(name, mode="abort")


def load(served, name, path, **fields):
    return served.http.post("/load_lora_adapter", lora_name=name, lora_path=str(path), **fields)


def sglang(adapter, params=SHORT, prompt=PROMPT):
    body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
    return body | {"lora_path": adapter}


def drawn(result):
    logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
    return list(tokens), logprobs


def logprobs_under(policy, tokens, prompt=PROMPT):
    return reference(policy, [*prompt, *tokens]).logprobs[len(prompt) - 1 :]


def assert_follows(policy, tokens, logprobs, prompt=PROMPT):
    assert tokens
    assert_close(logprobs, logprobs_under(policy, tokens, prompt))


def test_openais_client_names_an_adapter_as_its_model(api, served, policies):
    cards = {card.id: getattr(card, "parent", None) for card in api.models.list()}
    assert cards == {served.name: None, "experts": served.name, "linear": served.name}
    options = {"max_tokens": 4, "extra_body": {"return_token_ids": True, "ignore_eos": True}}

    reply = api.completions.create(model="linear", prompt=PROMPT, echo=True, logprobs=0, **options)
    [choice] = reply.choices
    assert reply.model == "linear"
    expected = reference(policies["linear"], PROMPT + choice.token_ids).logprobs
    assert_close(choice.logprobs.token_logprobs[1:], expected)

    reply = api.chat.completions.create(model="experts", messages=CHAT, logprobs=True, **options)
    [choice] = reply.choices
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert_follows(policies["experts"], choice.token_ids, logprobs, reply.prompt_token_ids)


def test_the_token_apis_take_an_adapter_for_each_prompt(served, model, policies):
    body = {"token_ids": PROMPT, "sampling_params": SHORT | {"logprobs": 0}}
    [choice] = served.http.post("/inference/v1/generate", model="experts", **body)["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert_follows(policies["experts"], choice["token_ids"], logprobs)

    served.client.sync_adapter("linear", policies["linear"], version=900)
    body = sglang(["linear", None, "experts"], SHORT | {"n": 2}, [PROMPT] * 3)
    results = served.http.post("/generate", **body)
    expected = [policies["linear"]] * 2 + [model] * 2 + [policies["experts"]] * 2
    for result, policy in zip(results, expected, strict=True):
        assert_follows(policy, *drawn(result))
    assert results[0]["meta_info"]["weight_version"] == "900"
    metrics = served.http.request("/metrics", method="GET").text
    assert 'moe_sampler_adapter_version{adapter="linear"} 900.0' in metrics


def test_a_load_replaces_the_adapter_under_its_running_requests(served, root, policies):
    """As prime-rl sends it, without a pause."""
    with served.generating("/generate", sglang("linear", ENDLESS)) as connection:
        load(served, "linear", root / "experts")
        served.wait_for_tokens(served.client.status().generated_tokens)
        served.http.post("/abort_request", abort_all=True)
        tokens, logprobs = drawn(accepted(finish(connection)))
    old, new = (logprobs_under(policies[name], tokens) for name in ("linear", "experts"))
    switch = (abs(old - logprobs) > 1e-4).argmax()
    assert switch >= 6
    assert_close(logprobs, [*old[:switch], *new[switch:]])


def test_an_unload_just_after_a_pause_lets_kept_requests_finish(served, policies):
    """As TRL retires an old version."""
    with (
        served.generating("/generate", sglang("linear", ENDLESS)) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        served.http.post("/pause?mode=keep")
        served.http.post("/unload_lora_adapter", lora_name="experts")
        served.http.post("/resume")
        unload = pool.submit(
            served.http.request, "/v1/unload_lora_adapter", {"lora_name": "linear"}
        )
        served.wait_for_tokens(served.client.status().generated_tokens)
        waited = not unload.done()
        served.http.post("/abort_request", abort_all=True)
        assert_follows(policies["linear"], *drawn(accepted(finish(connection))))
    assert waited and unload.result().status == 200
    assert served.client.status().adapters == {}


def test_a_kept_request_needs_its_adapter_back_when_the_pause_ends(served, root):
    with (
        served.generating("/generate", sglang("linear", ENDLESS)) as reloaded,
        served.generating("/generate", sglang("experts", ENDLESS)) as orphaned,
    ):
        wait_until(lambda: served.client.status().running == 2)
        served.http.post("/pause?mode=keep")
        for name in "linear", "experts":
            served.http.post("/unload_lora_adapter", lora_name=name)
        load(served, "linear", root / "linear")
        load(served, "linear", root / "experts")
        served.resume_briefly()
        assert accepted(finish(reloaded))["meta_info"]["weight_version"] == "2"
        assert "no adapter 'experts'" in finish(orphaned).json["error"]["message"]


def test_an_unknown_adapter_is_not_answered_by_the_base(served):
    for path, body, param in [
        ("/v1/completions", {"prompt": PROMPT, "model": "other"}, "model"),
        ("/inference/v1/generate", {"token_ids": PROMPT, "model": "other"}, "model"),
        ("/generate", sglang(["linear", "other"], prompt=[PROMPT] * 2), "lora_path"),
        ("/unload_lora_adapter", {"lora_name": "other"}, "lora_name"),
    ]:
        error = served.http.refusal(path, 404, **body)
        assert error["param"] == param
        assert "adapters ['experts', 'linear'], not 'other'" in error["message"]
    assert "2 entries for 1" in served.http.refusal("/generate", **sglang([None] * 2))["message"]


def test_links_are_followed_only_within_the_root(served, root, policies, tmp_path):
    outside = shutil.copytree(root / "experts", tmp_path / "outside")
    (root / "adapter-link").symlink_to(outside)
    paths = [outside, root / "adapter-link", f"{root}/../{tmp_path.name}/outside"]
    for name in "adapter_config.json", "adapter_model.safetensors":
        paths.append(copy := shutil.copytree(outside, root / f"linked-{name}"))
        (copy / name).unlink()
        (copy / name).symlink_to(outside / name)
    for path in paths:
        error = served.http.refusal("/load_lora_adapter", lora_name="new", lora_path=str(path))
        assert "outside --weights-root" in error["message"]
    (root / "latest").symlink_to("experts")
    load(served, "new", root / "latest")
    assert_follows(policies["experts"], *drawn(served.http.post("/generate", **sglang("new"))))


def test_a_bad_load_is_refused_with_its_fault(served, root, folder, model, policies):
    def refusal(path, name="linear", status=400):
        body = {"lora_name": name, "lora_path": str(path)}
        return served.http.refusal("/v1/load_lora_adapter", status, **body)["message"]

    assert "no such folder" in refusal(root / "absent")
    assert "needs adapter_config.json" in refusal(folder)
    assert "name of the base model" in refusal(root / "linear", served.name)
    for index, (policy, options, cause) in enumerate([
        (adapted(model, r=9), {}, "--max-adapter-rank 8"),
        (adapted(model, use_dora=True), {}, "use_dora cannot be served unmerged"),
        (policies["linear"], {"save_embedding_layers": True}, "cannot be served unmerged"),
        (policies["linear"], {"safe_serialization": False}, "and adapter_model.safetensors"),
    ]):  # fmt: skip
        policy.save_pretrained(path := root / f"refused-{index}", **options)
        assert cause in refusal(path)

    bad = shutil.copytree(root / "experts", root / "bad-adapter")
    torch.save({}, bad / "unfrozen_weights.pt")
    assert "trained base weights" in refusal(bad)
    (bad / "unfrozen_weights.pt").unlink()
    config = json.loads((bad / "adapter_config.json").read_text())
    (bad / "adapter_config.json").write_text(json.dumps(config | {"r": 2}))
    assert "rank 2, its tensors 4" in refusal(bad)
    weights = bad / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert f"cannot read {bad}" in refusal(bad)

    load(served, "third", root / "linear")
    assert "'fourth' does not fit" in refusal(root / "linear", "fourth", 429)
    assert served.client.status().adapters == {"experts": 1, "linear": 1, "third": 1}
    assert_follows(policies["linear"], *drawn(served.http.post("/generate", **sglang("linear"))))
