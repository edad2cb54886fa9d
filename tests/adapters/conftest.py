import pytest

from tests.adapters.cases import serve_base, sync_both


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with serve_base(tmp_path_factory.mktemp("base")) as started:
        yield started


@pytest.fixture
def setup(started):
    started.client.abort()
    sync_both(started)
    return started


@pytest.fixture
def client(setup):
    return setup.client
