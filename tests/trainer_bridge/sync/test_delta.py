"""Delta mode sends only what changed, and never builds on weights that the sampler lacks."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.trainer_bridge.sync.cases import PROMPT, assert_identical, failing_halfway, probe
from trainer_bridge import SamplerClient


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_two_percent_changed_is_under_a_tenth_of_the_bytes_and_lossless(tied, staging):
    client, weights = tied
    state = {k: v.bfloat16() for k, v in load_file(weights.folder / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    client.sync_weights(state, delta=True, bucket_bytes=32768)
    scores = [client.score([PROMPT])[0].logprobs]
    for _ in range(3):
        for weight in state.values():
            weight[torch.rand(weight.shape, generator=generator) < 0.02] *= -1.5
        client.sync_weights(state, delta=True, bucket_bytes=32768, staging=staging)
        assert client.last_sync.delta
        assert client.last_sync.sent_bytes < client.last_sync.weight_bytes / 10
        scores.append(client.score([PROMPT])[0].logprobs)

    client.sync_weights(state)
    assert np.array_equal(client.score([PROMPT])[0].logprobs, scores[-1])
    assert not np.array_equal(scores[-2], scores[-1])


def test_when_everything_changed_a_delta_is_no_larger_than_the_weights(client, a, b):
    client.sync_weights(a.model, delta=True)
    client.sync_weights(b.model, delta=True)
    assert client.last_sync.sent_bytes < 1.01 * client.last_sync.weight_bytes
    assert_identical(probe(client), b.fresh)


@pytest.mark.parametrize("event", ["another trainer", "deep sleep", "failure", "another layout"])
def test_everything_is_sent_when_the_base_differs(server, client, a, b, event):
    version, source = client.sync_weights(b.model, delta=True, bucket_bytes=32768), b.model
    if event == "another trainer":  # Which even takes the same version number.
        with SamplerClient(server.address) as other:
            other.sync_weights(a.model, version=version)
    elif event == "deep sleep":
        client.sleep(deep=True)
        client.wake()
    elif event == "failure":
        with pytest.raises(OSError):
            client.sync_weights(failing_halfway(a.model), delta=True, bucket_bytes=32768)
    else:
        source = load_file(b.folder / "model.safetensors")

    client.sync_weights(source, delta=True, bucket_bytes=32768)
    assert client.last_sync.sent_bytes > client.last_sync.weight_bytes
    assert_identical(probe(client), b.fresh)
    client.sync_weights(source, delta=True, bucket_bytes=32768)
    assert client.last_sync.sent_bytes < client.last_sync.weight_bytes / 50
    assert_identical(probe(client), b.fresh)
