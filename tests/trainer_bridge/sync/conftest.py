import pytest

from tests.servers import serve
from tests.tiny import save_tiny
from tests.trainer_bridge.sync.cases import FAMILY, Weights, probe
from trainer_bridge import SamplerClient


def _saved(factory, seed):
    folder = factory.mktemp("weights")
    return Weights(save_tiny(folder, FAMILY, seed), folder)


@pytest.fixture(scope="session")
def a(tmp_path_factory):
    return _saved(tmp_path_factory, 0)


@pytest.fixture(scope="session")
def saved_b(tmp_path_factory):
    return _saved(tmp_path_factory, 1)


@pytest.fixture(scope="session")
def b(saved_b):
    b = saved_b
    with serve(b.folder, "--kv-tokens", 4096) as server, SamplerClient(server.address) as client:
        b.fresh = probe(client)
    return b


@pytest.fixture(scope="session")
def server(a):
    with serve(a.folder, "--kv-tokens", 4096) as server, SamplerClient(server.address) as client:
        assert client.status().weight_version == 0
        a.fresh = probe(client)
        yield server


@pytest.fixture
def client(server, a):
    """Of a server that is awake and on A, whatever the last test left."""
    with SamplerClient(server.address) as client:
        client.wake()
        client.sync_weights(a.model, mode="abort")
        yield client


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    """A Granite with tied embeddings, served in bf16 with too small a pool to stage in."""
    folder = tmp_path_factory.mktemp("tied")
    model = save_tiny(folder, "granitemoe")
    flags = "--dtype", "bfloat16", "--kv-tokens", 256, "--max-model-len", 256
    with serve(folder, *flags) as server, SamplerClient(server.address) as client:
        yield client, Weights(model, folder, probe(client))
