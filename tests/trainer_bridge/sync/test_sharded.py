"""Sharded trainers that wait, offload, or shard in a way that cannot be synced."""

from types import SimpleNamespace

import torch

from tests.processes import run_ranks
from tests.trainer_bridge.sync.cases import assert_identical, probe
from trainer_bridge.sync import sources


def test_all_ranks_outwait_their_process_group_and_refuse_together(server, client, b, tmp_path):
    version = client.status().weight_version
    command = "tests.trainer_bridge.sync.waiting_trainer", server.address, tmp_path / "store"
    for output in run_ranks(2, *command):
        lines = [line[2:] for line in output.splitlines() if line.startswith("> ")]
        *synced, late, other_config, hook, fsdp1 = lines
        assert synced == [f"{version + 1}", f"{version + 2}", "True"]
        assert "DEADLINE_EXCEEDED" in late
        assert "rms_norm_eps is 0.5 in the model" in other_config
        assert "FSDP1" in hook and "FSDP1" in fsdp1
    assert_identical(probe(client), b.fresh)


class OffloadedShard(torch.Tensor):
    """Stands in for a DTensor on the CPU whose mesh has only NCCL."""

    device_mesh = SimpleNamespace(device_type="cuda")

    def full_tensor(self):
        raise RuntimeError("No backend type associated with device type cpu")

    def to(self, device):
        assert device == torch.device("cuda", 3)
        return SimpleNamespace(full_tensor=lambda: self.as_subclass(torch.Tensor))


def test_offloaded_shards_are_gathered_on_the_ranks_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    contents = sources.read({"weight": torch.arange(4.0).as_subclass(OffloadedShard)})
    assert next(contents.entries).load().tolist() == [0, 1, 2, 3]
    assert contents.device == torch.device("cuda", 3)
