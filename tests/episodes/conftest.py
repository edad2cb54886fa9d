import pytest

from tests.episodes.cases import serve_agent
from tests.serving.conftest import wait_until_idle


@pytest.fixture(scope="package")
def shared_agent(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture
def agent(shared_agent):
    """Idle, and with the checkpoint's weights as version 0."""
    client = shared_agent.client
    wait_until_idle(client)
    if client.status().weight_version:
        client.sync_weights(shared_agent.models[0], version=0)
    return shared_agent


@pytest.fixture
def client(agent):
    return agent.client
