"""The gateway's guards, and its life as a child of the server."""

import io
import json
import signal
import socket
import ssl
from base64 import b64decode
from contextlib import closing

import numpy as np
import pytest

from tests.gateway.cases import CHAT, PROMPT, Http, accepted, finish, gateway, http_url
from tests.processes import run_python
from tests.servers import (
    Shared,
    failed_start,
    serve,
    wait_until,
    wait_until_gone,
    write_certificates,
)
from tests.tiny import assert_same_routes, reference, save_tiny

pytest.importorskip("fastapi")

ENDLESS = {"prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True, "return_token_ids": True}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example:8000"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
)
def test_what_a_web_page_could_send_is_refused(served, headers):
    assert served.http.request("/v1/completions", {"prompt": [5]}, headers=headers).status == 403
    assert served.http.request("/v1/models", method="GET", headers=headers).status == 403


@pytest.mark.parametrize(
    "headers", [{"Host": "localhost:8000"}, {"Host": "[::1]:8000"}, {"Sec-Fetch-Site": "none"}]
)
def test_loopback_names_and_a_typed_address_are_let_in(served, headers):
    assert served.http.request("/health", method="GET", headers=headers).status == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[" * 10**6, "recursion limit"),
        (b'{"prompt": [5], "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[5]", "must be a JSON object"),
        (b"", "prompt: Field required"),
        (b'{"prompt": [%b]}' % b",".join([b"null"] * 10**5), "prompt: must be text"),
        (json.dumps({"prompt": [5], "x" * 10**6: 1}).encode(), "xxx is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_gets_a_short_answer(served, body, cause):
    reply = served.http.request("/v1/completions", body)
    assert reply.status == 400 and cause in reply.json["error"]["message"]
    assert len(reply.text) < 2500


def test_a_body_from_a_windows_file_is_read(served):
    reply = served.http.request("/detokenize", '{"tokens": [1]}\r\n'.encode("utf-8-sig"))
    assert accepted(reply) == {"prompt": "<s>"}


def test_an_oversized_body_is_refused_unread_or_as_it_comes(served):
    announced = served.http.request("/v1/completions", headers={"Content-Length": str(2**40)})
    chunked = served.http.request("/v1/completions", (b" " * 2**20 for _ in range(17)))
    assert announced.status == chunked.status == 413


def test_an_unknown_route_is_named(served):
    assert served.http.refusal("/v1/embeddings", 404)["message"] == "Not Found: POST /v1/embeddings"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_work(served, stream):
    before = served.client.status().generated_tokens
    with served.generating("/v1/completions", ENDLESS | {"stream": stream}):
        pass
    served.wait_until_idle()
    assert served.client.status().generated_tokens - before < 4000


def test_metrics_count_requests_and_carry_the_servers(served):
    from prometheus_client.parser import text_string_to_metric_families

    def metrics():
        families = text_string_to_metric_families(
            served.http.request("/metrics", method="GET").text
        )
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    before = metrics()
    served.http.post("/v1/completions", prompt=PROMPT, max_tokens=3, ignore_eos=True)
    growth = {key: value - before.get(key, 0) for key, value in metrics().items()}
    assert growth["moe_sampler_http_requests_total", "/v1/completions", "200"] == 1
    assert growth[("moe_sampler_generated_tokens_total",)] == 3
    assert before["vllm:cache_config_info", "16384"] == 1


def test_with_a_token_and_tls_it_needs_both_and_drains_with_the_server(tmp_path):
    """This model has no tokenizer."""
    model = save_tiny(tmp_path, "granitemoe", max_position_embeddings=8192)
    write_certificates(tmp_path)
    flags = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    flags += ["--read-only", "--routed-experts", "npy"]
    flags += ["--http-port", 0, "--kv-tokens", 8192, "--drain-seconds", 600]
    with serve(tmp_path, *flags, env={"MOE_SAMPLER_TOKEN": "correct-horse"}) as server:
        url, tls = http_url(server), ssl.create_default_context(cafile=tmp_path / "ca.pem")
        for headers in {}, {"Authorization": "Bearer wröng"}:
            assert Http(url, headers, tls).request("/health", method="GET").status == 401
        with pytest.raises(ConnectionError):
            Http(url).get("/health")
        http = Http(url, {"Authorization": "Bearer correct-horse", "Host": "sampler.example"}, tls)
        assert "no tokenizer" in http.refusal("/v1/completions", prompt="text")["message"]
        assert "--read-only" in http.refusal("/update_weights", 403, weight_dir=".")["message"]
        assert "--read-only" in http.refusal("/unload_lora_adapter", 403, lora_name="a")["message"]
        [choice] = http.post(
            "/inference/v1/generate", token_ids=PROMPT, sampling_params={"max_tokens": 1}
        )["choices"]
        routes = np.load(io.BytesIO(b64decode(choice["routed_experts"])))
        assert_same_routes(routes, reference(model, PROMPT + choice["token_ids"]))

        with closing(http.start("/v1/completions", ENDLESS)) as connection:
            wait_until(lambda: "running 1.0" in http.request("/metrics", method="GET").text)
            children = server.children()
            server.process.terminate()
            wait_until(lambda: http.request("/health", method="GET").status == 503)
            assert "stopping" in http.refusal("/v1/completions", 503, prompt=PROMPT)["message"]
            server.process.terminate()
            [choice] = accepted(finish(connection))["choices"]
        assert choice["finish_reason"] == "abort" and choice["token_ids"]
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
        wait_until_gone(children)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory, tokenizer):
    """A family without a response template, on a server with drafts and no `--weights-root`."""
    folder = tmp_path_factory.mktemp("mixtral")
    save_tiny(folder, "mixtral", vocab_size=len(tokenizer), max_position_embeddings=8192)
    tokenizer.save_pretrained(folder)
    with Shared(lambda: gateway(folder, "--draft-tokens", 3)) as shared:
        yield shared


def test_without_a_response_template_a_reply_is_all_content(mixtral):
    served, tools = mixtral.get(), [{"type": "function", "function": {"name": "add"}}]
    body = {"messages": CHAT, "tools": tools, "seed": 7, "max_tokens": 9}
    assert "response_template" in served.http.refusal("/v1/chat/completions", **body)["message"]
    [choice] = served.http.post("/v1/chat/completions", tool_choice="none", **body)["choices"]
    [expected] = served.expected(CHAT, max_new_tokens=9, chat_options={"tools": tools})
    assert choice["message"] == {"role": "assistant", "content": expected.text}


def test_without_a_root_no_folder_is_read(mixtral):
    served = mixtral.get()
    error = served.http.refusal("/update_weights", 403, weight_dir=served.name)
    assert "--weights-root" in error["message"]
    error = served.http.refusal("/load_lora_adapter", 403, lora_name="a", lora_path=served.name)
    assert "--weights-root" in error["message"]
    assert served.http.get("/server_info")["vllm_config"]["lora_config"] is None


def test_separate_requests_draft_from_each_other(mixtral):
    served, results, hits = mixtral.get(), [], []
    for _ in range(2):  # The text is random, so only the other request's can predict it.
        before = served.client.status().accepted_tokens
        body = ENDLESS | {"max_tokens": 32, "seed": 7}
        results += [served.http.post("/v1/completions", **body)["choices"][0]["token_ids"]]
        hits += [served.client.status().accepted_tokens - before]
    assert results[0] == results[1] and hits[0] < 4 and hits[1] > 16


def test_a_paused_request_returns_what_it_has_when_the_server_stops(mixtral):
    served = mixtral.get()
    with mixtral, served.generating("/v1/completions", ENDLESS) as connection:
        served.http.post("/pause?mode=keep")
        served.wait_until_idle()
        served.server.process.terminate()
        [choice] = accepted(finish(connection))["choices"]
        assert choice["finish_reason"] == "abort" and len(choice["token_ids"]) >= 6
        assert served.server.process.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server", "gateway"])
def test_the_two_processes_end_together(folder, victim, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    with gateway(folder, plain=True, env={"TMPDIR": str(temporary)}) as served:
        [child], process = served.server.children(), served.server.process
        assert list(temporary.glob("moe-sampler-*/grpc"))
        (process if victim == "server" else child).kill()
        assert process.wait(60) == (-signal.SIGKILL if victim == "server" else 1)
        wait_until_gone([child])
        assert ("The HTTP gateway exited" in served.server.log) == (victim == "gateway")
        assert not list(temporary.glob("moe-sampler-*"))


def test_a_port_that_is_taken_is_refused_before_the_model_loads(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        [line] = failed_start(folder, "--http-port", port)
    assert line.endswith(f"cannot listen at 127.0.0.1:{port}: Address already in use")


def test_the_server_itself_imports_no_http_library():
    code = "import sys, sampler.cli.serve; print({'fastapi', 'uvicorn'} & sys.modules.keys())"
    assert run_python("-c", code, plain=True).stdout == "set()\n"
