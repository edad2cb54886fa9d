"""vLLM's and SGLang's token APIs and controls, with gRPC and transformers as the references."""

import select
from base64 import b64decode
from contextlib import closing

import numpy as np
import pytest

from tests.gateway.cases import (
    PROMPT,
    SCRIPT,
    accepted,
    assert_close,
    assert_routes,
    finish,
    int32_routes,
)
from tests.servers import wait_until
from tests.tiny import reference

pytest.importorskip("fastapi")

VLLM = "/inference/v1/generate"


def vllm(tokens, **params):
    params = {"max_tokens": tokens, "seed": 7, "ignore_eos": True, "logprobs": 0, **params}
    return {"token_ids": PROMPT, "sampling_params": params}


def sglang(tokens, **fields):
    params = {"max_new_tokens": tokens, "sampling_seed": 7, "ignore_eos": True}
    wanted = {"return_logprob": True, "return_routed_experts": True}
    return {"input_ids": PROMPT, "sampling_params": params, **wanted, **fields}


def assert_is_choice(choice, rollout, start=0):
    entries, packed = choice["logprobs"]["content"], choice["routed_experts"]
    assert choice["token_ids"] == [entry["token_id"] for entry in entries] == rollout.token_ids
    assert [entry["token"] for entry in entries] == [f"token_id:{t}" for t in rollout.token_ids]
    assert_close([entry["logprob"] for entry in entries], rollout.logprobs)
    routes = np.frombuffer(b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"])
    assert_routes(routes, rollout.routes[start:])
    assert packed["start"] == start


def assert_is_result(result, rollout, start=0):
    logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
    assert list(tokens) == result["output_ids"] == rollout.token_ids
    assert result["text"] == rollout.text
    assert_close(logprobs, rollout.logprobs)
    assert_routes(int32_routes(result["meta_info"]), rollout.routes[start:])


@pytest.fixture(autouse=True)
def unpaused(served):
    yield
    served.http.post("/resume")


@pytest.mark.parametrize("start", [0, 13])
def test_vllms_api_gives_the_tokens_logprobs_and_routes_of_grpc(served, start):
    body = vllm(9, n=2, top_k=-1, min_p=0.0, routed_experts_prompt_start=start)
    choices = served.http.post(VLLM, cache_salt="v3", **body)["choices"]
    expected = served.expected(n=2, max_new_tokens=9, ignore_eos=True)
    for choice, rollout in zip(choices, expected, strict=True):
        assert_is_choice(choice, rollout, start)


@pytest.mark.parametrize("start", [0, 13])
def test_sglangs_api_gives_the_tokens_logprobs_and_routes_of_grpc(served, start):
    result = served.http.post("/generate", **sglang(9, routed_experts_start_len=start))
    [rollout] = served.expected(max_new_tokens=9, ignore_eos=True)
    assert_is_result(result, rollout, start)
    info = result["meta_info"]
    assert (info["prompt_tokens"], info["completion_tokens"]) == (len(PROMPT), 9)
    assert info["finish_reason"] == {"type": "length", "length": 9}
    assert info["weight_version"] == served.http.get("/get_weight_version")["weight_version"]


def test_sglangs_batches_are_lists_and_name_what_stopped_them(served, tokenizer):
    params = {"temperature": 0, "stop": "One", "no_stop_trim": True, "skip_special_tokens": False}
    first, second = served.http.post("/generate", text=SCRIPT[1::5][:2], sampling_params=params)
    assert (first["text"], second["text"]) == ("".join(SCRIPT[2:4]), "".join(SCRIPT[7:]))
    assert first["meta_info"]["finish_reason"] == {"type": "stop", "matched": "One"}
    assert second["meta_info"]["finish_reason"]["matched"] == tokenizer.eos_token_id


@pytest.mark.parametrize("start", [0, 6])
def test_sglang_scores_a_prompt_as_transformers_does(served, model, start):
    body = sglang(0, logprob_start_len=start, top_logprobs_num=2)
    body["sampling_params"]["temperature"] = 0.7
    info, expected = (
        served.http.post("/generate", **body)["meta_info"],
        reference(model, PROMPT, 0.7),
    )
    logprobs, tokens, _ = zip(*info["input_token_logprobs"], strict=True)
    assert list(tokens) == PROMPT[start:] and logprobs[0] is info["input_top_logprobs"][0] is None
    assert_close(logprobs[1:], expected.logprobs[start:])
    likeliest = [top[0][1] for top in info["input_top_logprobs"][1:]]
    assert likeliest == expected.logits[start:-1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        (VLLM, vllm(1, min_tokens=1), "min_tokens"),
        (VLLM, vllm(1) | {"features": {"mm_hashes": {}}}, "features"),
        (VLLM, vllm(-1), "sampling_params.max_tokens"),
        ("/generate", sglang(1, lora_path=3), "lora_path"),
        ("/generate", sglang(1, sampling_params={"regex": "a+"}), "regex"),
        ("/generate", sglang(1, sampling_params={"custom_params": {"a": 1}}), "custom_params"),
        ("/generate", sglang(1, text="both"), "input_ids"),
        ("/generate", sglang(1, logprob_start_len=21), "logprob_start_len"),
        ("/pause?mode=forever", {}, "query.mode"),
        ("/wake_up?tags=everything", {}, "tags"),
        ("/abort_request", {}, "rid"),
        ("/workers", {"url": "http://another.example:30000"}, "url"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(served, path, body, name):
    assert served.http.refusal(path, **body)["param"] == name


def test_samples_sent_one_by_one_share_their_prompts_work(served):
    prompt, before = np.random.default_rng(0).integers(4, 300, 650).tolist(), served.client.status()
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
    connections = [served.http.start("/generate", body) for _ in range(8)]
    assert len({tuple(accepted(finish(each))["output_ids"]) for each in connections}) == 8
    # Each computes at most the prompt's last page again.
    assert served.client.status().computed_tokens - before.computed_tokens < 650 + 8 * (64 + 4)


def load(served):
    [counts] = served.http.get("/v1/loads?include=core")["loads"]
    return counts["num_running_reqs"], counts["num_waiting_reqs"]


def test_what_slime_sends_to_find_an_engine_and_draw_from_it(served):
    """test_frameworks.py runs slime itself, given a checkout."""
    http, info = served.http, served.http.get("/server_info")
    assert info["tp_size"] * info["pp_size"] == 1  # The ranks that it gives us in its group.
    assert (info["enable_memory_saver"], info["enable_return_routed_experts"]) == (False, True)
    http.post("/workers", url=http.url, worker_type="regular")
    assert [worker["url"] for worker in http.get("/workers")["workers"]] == [http.url]
    body = sglang(5)
    body["sampling_params"] |= {"top_p": 1.0, "top_k": -1, "stop": None, "stop_token_ids": None}
    body["sampling_params"] |= {"no_stop_trim": True, "spaces_between_special_tokens": False}
    [expected] = served.expected(max_new_tokens=5, ignore_eos=True)
    assert_is_result(http.post("/generate", **body), expected)


def test_an_abort_returns_what_its_request_has_and_spares_the_others(served):
    with (
        served.generating("/generate", sglang(8000, rid="one")) as one,
        closing(served.http.start("/generate", sglang(8000, rid="one more"))) as other,
    ):
        wait_until(lambda: load(served) == (2, 0))
        served.http.post("/abort_request", rid="one")
        result = accepted(finish(one))
        assert load(served) == (1, 0)
        served.http.post("/abort_request", abort_all=True)
        assert load(served) == (0, 0)
        assert accepted(finish(other))["meta_info"]["finish_reason"]["type"] == "abort"
    assert result["meta_info"]["finish_reason"]["type"] == "abort"
    [expected] = served.expected(max_new_tokens=len(result["output_ids"]), ignore_eos=True)
    assert_is_result(result, expected)


def test_a_pause_aborts_by_default_and_holds_new_requests(served):
    with served.generating("/generate", sglang(8000)) as running:
        served.http.post("/pause_generation")
        assert accepted(finish(running))["meta_info"]["finish_reason"]["type"] == "abort"
    held, dropped = (served.http.start("/generate", sglang(4, rid=rid)) for rid in "ab")
    wait_until(lambda: load(served) == (0, 2))
    [expected] = served.expected(max_new_tokens=4, ignore_eos=True)  # gRPC is not paused.
    served.http.post("/abort_request", rid="b")
    empty = accepted(finish(dropped))
    assert empty["output_ids"] == [] and "routed_experts" not in empty["meta_info"]
    assert served.http.get("/is_paused")["is_paused"] and load(served) == (0, 1)
    served.http.post("/continue_generation")
    assert_is_result(accepted(finish(held)), expected)


def test_a_pause_that_waits_lets_running_requests_finish(served):
    with served.generating(VLLM, vllm(40)) as running:
        served.http.post("/pause?mode=wait")
        assert not served.client.status().running
        assert len(accepted(finish(running))["choices"][0]["token_ids"]) == 40


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_a_pause_keeps_go_on_unchanged_even_after_sleep(served, stream):
    body = vllm(8000, n=2, routed_experts_prompt_start=5) | {"stream": stream}
    with served.generating(VLLM, body) as connection:
        served.http.post("/pause?mode=keep&clear_cache=false")
        wait_until(lambda: load(served) == (0, 1))
        served.http.post("/sleep?level=1")
        served.http.post("/wake_up")
        assert stream or not select.select([connection.sock], [], [], 0)[0]
        served.resume_briefly()
        reply = finish(connection)
    pieces = [c for each in (reply.events if stream else [reply.json]) for c in each["choices"]]
    for index in range(2):
        own = [piece for piece in pieces if piece["index"] == index]
        entries = [entry for piece in own for entry in piece["logprobs"]["content"]]
        tokens = [token for piece in own for token in piece["token_ids"]]
        rollout = served.expected(n=2, max_new_tokens=len(tokens), ignore_eos=True)[index]
        assert_is_choice(
            own[-1] | {"token_ids": tokens, "logprobs": {"content": entries}}, rollout, 5
        )
        assert own[-1]["finish_reason"] == "abort"


def test_each_event_of_sglangs_stream_has_all_so_far(served):
    *partial, last = served.http.request("/generate", sglang(30, stream=True)).events
    assert_is_result(last, served.expected(max_new_tokens=30, ignore_eos=True)[0])
    assert partial and all(event["meta_info"]["finish_reason"] is None for event in partial)
    for event in partial:
        assert last["text"].startswith(event["text"])
        assert event["output_ids"] == last["output_ids"][: event["meta_info"]["completion_tokens"]]


def test_released_memory_comes_back_with_the_kv_cache(served):
    http = served.http
    http.post("/release_memory_occupation")
    http.post("/resume_memory_occupation", tags=["weights"])
    assert http.get("/is_sleeping")["is_sleeping"] and http.get("/health")["state"] == "asleep"
    assert http.request("/health_generate", method="GET").status == 503
    assert "asleep" in http.refusal("/generate", 409, **sglang(1))["message"]
    http.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert http.get("/health_generate") and http.post("/generate", **sglang(1))["output_ids"]
