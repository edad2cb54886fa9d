"""Two replicas share one card."""

import time

import numpy as np
import pytest

from tests.checks import assert_same_bits
from tests.fleet import cases
from tests.servers import serve, wait_until
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.gpu

SHAPE = {"max_position_embeddings": 8192}
RECORDS = "logprobs", "routes", "versions"
CALL = {"n": 4, "max_new_tokens": 4000, "seed": 1, "ignore_eos": True, "routes": True}


def kill_in_mid_batch(server, client, index):
    victim = cases.replica_process(server, index)
    wait_until(lambda: client.status().replicas[index].rollouts)
    time.sleep(0.1)
    assert client.status().replicas[index].rollouts
    victim.kill()


def test_killing_a_replica_in_mid_batch_changes_no_bit(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", **SHAPE)
    flags = ["--replicas", 2, "--device", "cuda:0,0", "--dtype", "bfloat16", "--kv-tokens", 2**18]
    flags += ["--max-running", 32, "--max-step-tokens", 256]
    prompts = cases.prompts(8, 70)
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        assert client.status().bit_exact and "other weights" not in server.log
        assert client.sync_weights(tiny_model("qwen3_moe", 1, **SHAPE)) == 1
        expected = cases.flat(client.generate(prompts, **CALL))

        stream = client.stream(prompts, **CALL)
        kill_in_mid_batch(server, client, 0)
        assert_same_bits(cases.in_order(stream), expected, RECORDS)
        assert [replica.restarts for replica in client.status().replicas] == [1, 0]

        # The new one copies the weights from the other, and then redoes that one's rollouts.
        cases.wait_until_whole(client)
        stream = client.stream(prompts, **CALL)
        kill_in_mid_batch(server, client, 1)
        assert_same_bits(cases.in_order(stream), expected, RECORDS)
        assert np.unique(expected[0].versions).tolist() == [1]
