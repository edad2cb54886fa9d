"""A sync works on one CPU thread, and leaves the trainer's own code all of its threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sampler_protos.transfer.threads import cpu_threads

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_the_limit_spares_other_threads_and_ends_with_an_error():
    with pytest.raises(OSError), cpu_threads(1), ThreadPoolExecutor() as pool:
        assert torch.get_num_threads() == 1
        assert pool.submit(torch.get_num_threads).result() == 3
        raise OSError
    assert torch.get_num_threads() == 3


def test_a_source_runs_with_the_trainers_threads(client, a):
    seen = set()

    def source():
        for pair in a.model.state_dict().items():
            seen.add(torch.get_num_threads())
            yield pair

    client.sync_weights(source(), bucket_bytes=32768)
    assert seen == {3}
