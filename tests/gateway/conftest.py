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
    room = "--max-adapters", 3, "--max-adapter-rank", 8, "--adapter-experts"
    with gateway(folder, *flags, *room, env=LOOPBACK) as running:
        yield running


@pytest.fixture
def served(shared):
    shared.wait_until_idle()
    return shared


@pytest.fixture(scope="module")
def api(shared):
    openai = pytest.importorskip("openai")
    plain = openai.DefaultHttpxClient(trust_env=False)
    url = f"{shared.http.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=plain) as client:
        yield client
