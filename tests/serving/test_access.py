"""TLS, the bearer token, and the guard on addresses beyond loopback."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from sampler.errors import StartupError
from sampler.serving.access import Access, check_exposure, read_token
from sampler_protos.channels import Endpoint, open_channel
from tests.checks import refused
from tests.servers import serve, write_certificates
from tests.tiny import save_tiny
from trainer_bridge import AsyncSamplerClient, SamplerClient

TOKEN = "correct-horse"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    model = save_tiny(folder, "granitemoe")
    write_certificates(folder)
    (folder / "token").write_text(f"\ufeff{TOKEN}\r\n", "utf-8")
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    with serve(folder, *flags, "--token-file", folder / "token", "--kv-tokens", 4096) as server:
        yield SimpleNamespace(
            server=server, address=server.address, ca=folder / "ca.pem", model=model
        )


def channel(secured, token):
    roots = secured.ca.read_bytes()
    return open_channel(
        Endpoint(address=secured.address, token=token, tls=True, root_certificates=roots)
    )


def test_both_clients_work_with_the_token_over_tls(secured, monkeypatch):
    with SamplerClient(secured.address, token=TOKEN, tls_ca=secured.ca) as client:
        assert client.sync_weights(secured.model) == 1
        stream = client.stream([[5]] * 2, max_new_tokens=[1, 2000], ignore_eos=True)
        assert next(stream).versions.tolist() == [1]
        stream.close()
        assert len(client.score([[5, 6]])[0].logprobs) == 1
        with refused("INVALID_ARGUMENT", "prompt 0"):
            client.generate([[]])

    async def run():
        async with AsyncSamplerClient(secured.address, tls_ca=secured.ca) as client:
            assert await client.sync_weights(secured.model) == 2
            assert (await client.generate([[5]], max_new_tokens=1))[0][0].versions.tolist() == [2]

    monkeypatch.setenv("MOE_SAMPLER_TOKEN", TOKEN)
    asyncio.run(run())
    assert TOKEN not in secured.server.log


@pytest.mark.parametrize("token", [None, TOKEN[:-1], TOKEN + "x"])
def test_every_method_of_every_service_needs_the_token(secured, token, monkeypatch):
    with channel(secured, TOKEN) as trusted:
        database = ProtoReflectionDescriptorDatabase(trusted)
        pool = descriptor_pool.DescriptorPool(database)
        services = [pool.FindServiceByName(name) for name in database.get_services()]
    assert len(services) >= 4
    with channel(secured, token) as untrusted:
        for service in services:
            for method in service.methods:
                call = untrusted.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]))
                assert call.code() == grpc.StatusCode.UNAUTHENTICATED

    monkeypatch.delenv("MOE_SAMPLER_TOKEN", raising=False)
    with refused("UNAUTHENTICATED", "wrong token" if token else "needs a token"):
        SamplerClient(secured.address, token=token, tls_ca=secured.ca)


def test_plain_text_and_an_unknown_authority_are_refused(secured, tmp_path):
    with refused("UNAVAILABLE", "without TLS"):
        SamplerClient(secured.address, token=TOKEN, connect_timeout=0.2)
    write_certificates(tmp_path)
    with refused("UNAVAILABLE", "(?i)certificate"):
        SamplerClient(secured.address, token=TOKEN, tls_ca=tmp_path / "ca.pem", connect_timeout=1e4)


def test_only_loopback_goes_without_a_token_or_consent(caplog):
    # The guard only reads the address; nothing is bound here.
    for access in (Access(), Access(host="localhost"), Access(host="[::1]")):
        check_exposure(access)
    for host in ("0.0.0.0", "::"):
        with pytest.raises(StartupError, match="not a loopback address"):
            check_exposure(Access(host=host))
        check_exposure(Access(host=host, allow_unauthenticated=True))
    assert not caplog.text
    check_exposure(Access(host="0.0.0.0", token=TOKEN))
    assert "in the clear" in caplog.text


def test_an_empty_token_does_not_turn_the_check_off(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_SAMPLER_TOKEN", TOKEN)
    assert read_token(None) == TOKEN
    (tmp_path / "token").write_text("\n")
    monkeypatch.setenv("MOE_SAMPLER_TOKEN", "")
    for file in (tmp_path / "token", None):
        with pytest.raises(StartupError, match="not empty"):
            read_token(file)
