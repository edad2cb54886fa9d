"""Between a client and a server of different releases, nothing is ignored silently."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sampler_protos.errors import sampler_errors
from sampler_protos.v1 import sampler_pb2 as pb
from tests.checks import refused
from tests.episodes.cases import PROMPT, cut
from trainer_bridge import SamplerClient


@pytest.fixture
def old_client(agent):
    """Behind a proxy that has only methods of release 0.1.0."""
    server = grpc.server(ThreadPoolExecutor(2))
    with grpc.insecure_channel(agent.server.address) as channel:
        generate = channel.unary_stream("/moe_sampler.v1.Sampler/Generate")
        status = channel.unary_unary("/moe_sampler.v1.Sampler/Status")
        methods = {
            "Generate": grpc.unary_stream_rpc_method_handler(lambda data, _: generate(data)),
            "Status": grpc.unary_unary_rpc_method_handler(lambda data, _: status(data)),
        }
        service = grpc.method_handlers_generic_handler("moe_sampler.v1.Sampler", methods)
        server.add_generic_rpc_handlers([service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with SamplerClient(f"127.0.0.1:{port}") as client:
            yield client
        server.stop(0).wait()


def test_an_old_server_does_what_it_could_and_is_named_for_the_rest(old_client):
    settings = {"max_new_tokens": 4, "ignore_eos": True, "routes": True}
    [group] = old_client.stream_groups([PROMPT], seed=0, **settings)
    [resumed] = old_client.resume([cut(group[0], 2)], ignore_eos=True)
    assert resumed.token_ids == group[0].token_ids
    chat = [{"role": "user", "content": "Hello"}]
    for feature, call in {
        "episodes": lambda: old_client.extend(group, ["more"]),
        "chat_options": lambda: old_client.generate([chat], chat_options={"enable_thinking": 0}),
        "adapters": lambda: old_client.generate([PROMPT], adapter="maths"),
        "routes_from": lambda: old_client.generate([PROMPT], routes_from=1),
        "top_logprobs": lambda: old_client.generate([PROMPT], top_logprobs=1),
        "stream_tokens": lambda: list(old_client.stream_tokens([PROMPT])),
        "rollouts beside fresh": lambda: old_client.generate([cut(resumed, 1), PROMPT], n=2),
        "a stream's abort": lambda: old_client.stream([PROMPT], **settings).abort(),
    }.items():
        with refused("UNIMPLEMENTED", f"too old for {feature}.*upgrade"):
            call()


def test_a_field_of_a_later_release_is_refused(agent):
    field_99 = b"\x98\x06\x01"
    prompt = pb.Prompt.FromString(pb.Prompt(text="goats").SerializeToString() + field_99)
    with grpc.insecure_channel(agent.server.address) as channel:
        generate = channel.unary_stream("/moe_sampler.v1.Sampler/GenerateStrict")
        for data in field_99, pb.GenerateRequest(prompts=[prompt]).SerializeToString():
            with refused("UNIMPLEMENTED", "does not know"), sampler_errors():
                list(generate(data))
