from functools import partial

import pytest

pytest.importorskip("trl")

from tests.servers import serve
from tests.trainer_bridge.digits import save_digit_model
from tests.trainer_bridge.trl.cases import new_trainer


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    save_digit_model(folder)
    return folder


@pytest.fixture(scope="package")
def address(folder):
    with serve(folder, "--kv-tokens", 8192) as server:
        yield server.address


@pytest.fixture
def make_trainer(folder, address, tmp_path):
    return partial(new_trainer, folder, address, tmp_path)
