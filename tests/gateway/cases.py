"""A tiny chat model that can be made to call a tool, and a plain HTTP client."""

import http.client
import json
from base64 import b64decode
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from subprocess import PIPE
from urllib.parse import urlsplit

import numpy as np
import torch

from tests.processes import start_python
from tests.servers import serve, wait_until
from tests.serving.tokenizer import VOCAB_SIZE, byte_level_tokenizer
from tests.tiny import tiny_model
from trainer_bridge import SamplerClient

MAX_MODEL_LEN = 8192
LAYERS, MOE_LAYERS, TOP_K = 3, [0, 2], 2
PROMPT = [(7 * position + 5) % 200 + 4 for position in range(20)]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
CHAT = [{"role": "user", "content": "how many sheep remain?"}]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
SCRIPT = [
    "<think>",
    "\nI should add.\n",
    "</think>",
    "\n\nOne moment.",
    "<tool_call>",
    '\n{"name": "add", ',
    '"arguments": {"a": 2, "b": 3}}\n',
    "</tool_call>",
    "<end>",
]
"""Each is one token, and after each the model's greedy choice is the next. The markup is Qwen's."""
MARKUP = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<tool_response>", "</tool_response>"]


def chat_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(SCRIPT[:-1] + MARKUP)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def chat_model(seed=0):
    """Its middle layer is dense."""
    model = tiny_model(
        "qwen3_moe",
        seed,
        vocab_size=VOCAB_SIZE + len(SCRIPT[:-1] + MARKUP),
        max_position_embeddings=MAX_MODEL_LEN,
        num_hidden_layers=LAYERS,
        mlp_only_layers=[1],
    )
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    script = chat_tokenizer().convert_tokens_to_ids(SCRIPT)
    for axis, (token, successor) in enumerate(pairwise(script)):
        direction = torch.eye(head.shape[1])[axis]
        embedding[token], head[successor] = 100 * direction, direction
    return model


@dataclass
class Reply:
    status: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        *events, done = [line.removeprefix("data: ") for line in self.text.split("\n") if line]
        assert done == "[DONE]"
        return list(map(json.loads, events))


class Http:
    def __init__(self, url, headers=None, tls=None):
        self.url, self._headers, self._tls = url, headers or {}, tls

    def start(self, path, body=None, method="POST", headers=None):
        """A connection on which the request has been sent. `body` is JSON's content, or bytes."""
        address = urlsplit(self.url).netloc
        if self._tls:
            connection = http.client.HTTPSConnection(address, timeout=120, context=self._tls)
        else:
            connection = http.client.HTTPConnection(address, timeout=120)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method, path, data, self._headers | (headers or {}))
        return connection

    def request(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def post(self, path, **fields):
        return accepted(self.request(path, fields))

    def get(self, path):
        return accepted(self.request(path, method="GET"))

    def refusal(self, path, status=400, **fields):
        reply = self.request(path, fields)
        assert reply.status == status, reply.text
        return reply.json["error"]


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.read().decode())


def accepted(reply):
    assert reply.status == 200, reply.text
    return reply.json


@dataclass
class Gateway:
    name: str
    server: object
    http: Http
    client: SamplerClient
    """Over gRPC, for the results to compare with."""

    def expected(self, prompt=PROMPT, seed=7, **options):
        """The group that gRPC gives."""
        return self.client.generate([prompt], seed=[seed], routes=True, **options)[0]

    def wait_until_idle(self):
        wait_until(lambda: not ((now := self.client.status()).queued_tokens or now.running))

    def wait_for_tokens(self, before):
        wait_until(lambda: self.client.status().generated_tokens >= before + 6)

    def resume_briefly(self):
        """Ends a pause, and aborts the requests once they have drawn some more tokens."""
        before = self.client.status().generated_tokens
        self.http.post("/resume")
        self.wait_for_tokens(before)
        self.http.post("/abort_request", abort_all=True)

    @contextmanager
    def generating(self, path, body):
        """A connection whose request has drawn its first tokens."""
        before = self.client.status().generated_tokens
        with closing(self.http.start(path, body)) as connection:
            self.wait_for_tokens(before)
            yield connection


def http_url(server):
    return server.wait_for_log(r"HTTP at (\S+)\n")[1]


@contextmanager
def gateway(folder, *flags, **options):
    with (
        serve(folder, "--http-port", 0, "--kv-tokens", 16384, *flags, **options) as server,
        SamplerClient(server.address) as client,
    ):
        yield Gateway(str(folder), server, Http(http_url(server)), client)


def assert_close(logprobs, expected):
    """On a CPU, a prefix cache hit changes a product's shape, and so its last bits."""
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=1e-4)


def int32_routes(meta_info):
    return np.frombuffer(b64decode(meta_info["routed_experts"]), "<i4").reshape(-1, LAYERS, TOP_K)


def assert_routes(routes, expected):
    """HTTP clients get a row for the dense layer too."""
    assert routes.shape == (len(expected), LAYERS, TOP_K)
    assert np.array_equal(routes[:, MOE_LAYERS], expected) and not routes[:, 1].any()


@contextmanager
def stalled_trainer(served, folder, version, moment, backend="gloo", env=LOOPBACK):
    """A process that is half way through an update, and goes on after a line of input."""
    command = "tests.gateway.sglang_trainer", served.http.url, folder, backend, version, moment
    with start_python("-m", *command, env=env, stdin=PIPE, stdout=PIPE) as process:
        try:
            assert "halfway\n" in iter(process.stdout.readline, "")
            yield process
        finally:
            process.kill()
