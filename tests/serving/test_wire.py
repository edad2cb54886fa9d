"""The service as any gRPC client sees it."""

import pickle
import signal
import socket
import time

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from sampler.serving.wire import split_field
from sampler_protos.channels import MAX_MESSAGE_BYTES, Endpoint, open_channel
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from tests.checks import refused
from tests.serving.conftest import wait_until_idle
from tests.serving.test_sampling import PROMPT
from trainer_bridge import SamplerClient

PROMPT_BYTES = np.array(PROMPT, "<i4").tobytes()


def parts(responses):
    return [part for response in responses for part in response.parts]


def test_a_default_stub_moves_over_4_mib_of_routes_both_ways(wide):
    ids = np.random.default_rng(0).integers(0, 200, 2040).astype("<i4")
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=ids.tobytes())], max_new_tokens=1, routes=True
    )
    pieces = parts(wide.stub.Generate(request))
    assert [piece.more for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    shape, data = pieces[0].route_shape, b"".join(piece.routes for piece in pieces)
    assert len(data) > 4 * 2**20 and shape.bytes_per_id == 2
    routes = np.frombuffer(data, "<i2").reshape(shape.rows, shape.layers, shape.top_k)
    assert routes.max() == 511
    [[rollout]] = wide.client.generate([ids], max_new_tokens=1, routes=True)
    assert np.array_equal(np.sort(rollout.routes[:2000]), np.sort(routes[:2000]))

    forced = 511 - routes
    sequence = pb.ScoreRequest(
        token_ids=ids.tobytes() + PROMPT_BYTES[:4], route_shape=shape, routes=forced.tobytes()
    )
    scored = b"".join(piece.routes for piece in parts(wide.stub.Score(iter([sequence]))))
    used = np.frombuffer(scored, "<i2").reshape(forced.shape)
    assert np.array_equal(np.sort(used), np.sort(forced))


@pytest.mark.parametrize("reuse", [False, True])
def test_a_prompt_travels_once_per_group_if_the_client_agrees(chatty, reuse):
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=PROMPT_BYTES)],
        n=3,
        max_new_tokens=2,
        ignore_eos=True,
        routes=True,
        reuse_prompts=reuse,
    )
    sent = [
        (p.reuses_prompt, p.prompt_ids, len(p.routes)) for p in parts(chatty.stub.Generate(request))
    ]
    whole, rest = (False, PROMPT_BYTES, 6 * 4), (True, b"", 2 * 4)
    assert sent == [whole] + [rest if reuse else whole] * 2


def test_reflection_describes_every_service(chatty):
    database = ProtoReflectionDescriptorDatabase(chatty.channel)
    services = set(database.get_services())
    assert {"moe_sampler.v1.Sampler", "moe_sampler.v1.Weights", "grpc.health.v1.Health"} < services
    [service] = database.FindFileContainingSymbol("moe_sampler.v1.Sampler").service
    assert {method.name for method in service.method} >= {"Generate", "Score", "Status", "Abort"}


def test_a_call_survives_ten_keepalive_periods_of_silence(chatty):
    endpoint = Endpoint(address=chatty.server.address, keepalive_seconds=0.5)
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=PROMPT_BYTES)], max_new_tokens=1, ignore_eos=True
    )

    def slowly():
        time.sleep(5)
        yield request

    with open_channel(endpoint) as channel:
        generate = channel.stream_stream(
            "/moe_sampler.v1.Sampler/Generate",
            pb.GenerateRequest.SerializeToString,
            pb.GenerateResponse.FromString,
        )
        [rollout] = parts(generate(slowly()))
    assert rollout.finish_reason == pb.FINISH_REASON_LENGTH


def test_proxy_variables_are_ignored(chatty, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        with SamplerClient(chatty.server.address, connect_timeout=10) as client:
            assert client.status().state == "serving"


def test_a_burst_of_calls_is_answered_in_full(chatty):
    with open_channel(Endpoint(address=chatty.server.address)) as channel:
        status = SamplerStub(channel).Status
        status(pb.StatusRequest())
        # Stopped, so that they all arrive at once.
        chatty.server.process.send_signal(signal.SIGSTOP)
        try:
            calls = [status.future(pb.StatusRequest()) for _ in range(3000)]
        finally:
            chatty.server.process.send_signal(signal.SIGCONT)
        assert {call.result().state for call in calls} == {"serving"}


def test_an_oversized_message_is_refused(chatty):
    call = chatty.channel.unary_stream("/moe_sampler.v1.Sampler/Generate")
    assert call(bytes(MAX_MESSAGE_BYTES + 1)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    with refused("INVALID_ARGUMENT", "bytes in one message"):
        chatty.client.generate([np.zeros(MAX_MESSAGE_BYTES // 4, np.int32)])
    assert chatty.client.status().state == "serving"


def outcome(call):
    try:
        list(call)
    except grpc.RpcError:
        assert call.details()
    return call.code().name


def test_a_pickle_is_not_a_request(chatty):
    data = pickle.dumps({"prompts": [[1, 2]]})
    generate = chatty.channel.unary_stream("/moe_sampler.v1.Sampler/Generate")
    score = chatty.channel.stream_stream("/moe_sampler.v1.Sampler/Score")
    assert outcome(generate(data)) == outcome(score(iter([data]))) == "INVALID_ARGUMENT"


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


counts = st.sampled_from([0, 1, 2, 3, 320, 2**31, 2**32 - 1])
lengths = st.integers(0, 3)
ids = st.binary(max_size=9) | st.lists(st.integers(-1, 321), max_size=5).map(
    lambda values: np.array(values, "<i4").tobytes()
)
reals = st.floats() | st.floats(0, 1) | st.sampled_from([1e-6, 1e6, 1e-300])
samplings = some(temperature=reals, top_p=reals, top_k=counts)
messages = some(
    role=st.sampled_from(["user", "", "tool"]),
    content=st.text(max_size=5),
    extra_json=st.sampled_from(
        ["{", "[]", '{"content": 5}', '{"content": "\\ud800"}', '{"role": []}', "[" * 5000]
    ),
)
prompts = st.builds(
    lambda content, rest: content | rest,
    some(token_ids=ids) | some(text=st.text()) | some(chat=some(messages=st.lists(messages))),
    some(max_new_tokens=lengths, sampling=samplings, first_sample=counts, resumed_tokens=counts),
)
generate_requests = st.builds(
    pb.GenerateRequest,
    prompts=st.lists(prompts, min_size=1, max_size=2),
    n=st.none() | counts.filter(lambda n: n != 320),
    max_new_tokens=lengths,
    sampling=st.none() | samplings,
    seed=st.integers(0, 2**64 - 1),
    stop=st.lists(st.text(max_size=3), max_size=1),
    stop_token_ids=st.lists(counts, max_size=1),
    routes=st.booleans(),
    reuse_prompts=st.booleans(),
)
score_requests = st.builds(
    pb.ScoreRequest,
    token_ids=ids,
    temperature=st.none() | reals,
    route_shape=st.none() | some(rows=counts, layers=counts, top_k=counts, bytes_per_id=lengths),
    routes=st.sampled_from([b"", bytes([0, 1, 2, 3]), bytes([255] * 8)]),
)


def test_malformed_requests_get_typed_errors_and_the_server_goes_on(chatty):
    outcomes = set()

    @settings(derandomize=True, deadline=None, max_examples=400, database=None)
    @given(generate_requests | score_requests, st.none() | st.tuples(st.integers(0), st.binary()))
    def send(request, damage):
        data = request.SerializeToString()
        if damage:
            data = data[: damage[0] % (len(data) + 1)] + damage[1]
        if isinstance(request, pb.GenerateRequest):
            call = chatty.channel.unary_stream("/moe_sampler.v1.Sampler/Generate")(data)
        else:
            call = chatty.channel.stream_stream("/moe_sampler.v1.Sampler/Score")(iter([data]))
        code = outcome(call)
        assert code in ("OK", "INVALID_ARGUMENT"), call.details()
        outcomes.add((type(request), code))
        wait_until_idle(chatty.client)

    send()
    assert len(outcomes) == 4  # Of either kind, some were answered and some refused.


@pytest.mark.parametrize(
    "method", ["Weights/Describe", "Weights/Sleep", "Weights/Wake", "Placement/GetPlan"]
)
def test_garbage_is_refused_by_every_service(chatty, method):
    with pytest.raises(grpc.RpcError) as caught:
        chatty.channel.unary_unary(f"/moe_sampler.v1.{method}")(b"\xff\xff", timeout=60)
    assert caught.value.code().name == "INVALID_ARGUMENT"
    assert chatty.client.status().state == "serving"


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(generate_requests)
def test_splitting_off_the_prompts_reads_a_request_as_protobuf_does(request_):
    unknown = b"\xf9\x07" + bytes(8) + b"\xfd\x07" + bytes(4)
    data = request_.SerializeToString() + unknown + request_.SerializeToString()
    rest, parts = split_field(data, 1, "prompts", 10)
    joined = pb.GenerateRequest.FromString(rest)
    joined.prompts.extend(pb.Prompt.FromString(bytes(part)) for part in parts)
    assert joined == pb.GenerateRequest.FromString(data)
