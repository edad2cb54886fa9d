"""Arrays and other odd values work as arguments, or are refused by name."""

import numpy as np
import pytest
import torch

from tests.checks import refused
from tests.serving.test_text import spanning_stop
from trainer_bridge import SamplerClient

SEVERAL = np.array([1, 2])


def test_stops_may_be_arrays(chatty):
    client, settings = chatty.client, {"max_new_tokens": 60, "ignore_eos": True, "seed": 3}
    [[whole]] = client.generate(["sheep"], stop=np.array([], str), **settings)
    stop, end = spanning_stop(chatty.tokenizer, whole.token_ids)
    [[stopped]] = client.generate(np.array(["sheep"]), stop=np.array([stop, "§§§"]), **settings)
    assert stopped.token_ids == whole.token_ids[:end]


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        ("generate", "stop", SEVERAL),
        ("generate", "ignore_eos", SEVERAL),
        ("generate", "routes", torch.ones(2)),
        pytest.param("generate", "temperature", 10**400, id="huge"),
        ("status", "timeout", "5"),
        ("abort", "timeout", SEVERAL),
        ("sleep", "deep", SEVERAL),
        ("sleep", "mode", np.array(["wait", "abort"])),
        ("sync_weights", "delta", SEVERAL),
        ("sync_weights", "staging", np.array(["host"])),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_by_name(chatty, call, name, value):
    first = {"generate": [["sheep"]], "sync_weights": [chatty.model]}.get(call, [])
    with refused("INVALID_ARGUMENT", name):
        getattr(chatty.client, call)(*first, **{name: value})


@pytest.mark.parametrize("name", ["tls", "tls_ca", "connect_timeout", "wait_for_model"])
def test_so_is_a_client_option(chatty, name):
    with refused("INVALID_ARGUMENT", name):
        SamplerClient(chatty.server.address, **{name: SEVERAL})
