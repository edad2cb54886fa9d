"""The one server that most tests here share."""

import pytest

from tests.gateway.cases import chat_model, chat_tokenizer, gateway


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
    with gateway(folder) as running:
        yield running


@pytest.fixture
def served(shared):
    shared.wait_until_idle()
    return shared
