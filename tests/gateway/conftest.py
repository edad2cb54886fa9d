"""The one server that most tests here share."""

import pytest

from tests.gateway.cases import LOOPBACK, chat_model, chat_tokenizer, gateway


@pytest.fixture(scope="package")
def model():
    return chat_model()


@pytest.fixture(scope="package")
def tokenizer():
    return chat_tokenizer()


@pytest.fixture(scope="package")
def folder(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("weights") / "start"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def shared(folder):
    flags = "--weights-root", folder.parent, "--routed-experts", "object"
    with gateway(folder, *flags, env=LOOPBACK) as running:
        yield running


@pytest.fixture
def served(shared):
    shared.wait_until_idle()
    return shared
