"""The room that is really there, for stages and for sleep."""

from types import SimpleNamespace

import pytest
import torch

from sampler import host_memory
from sampler.weight_sync.staging import Stages, WeightStorage

MIB = 2**20


@pytest.mark.parametrize(
    ("membership", "root", "names", "unlimited"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "9:cpu:/other\n4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63 - 4096,
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_cgroup_limit_counts_and_page_cache_is_room(
    tmp_path, monkeypatch, membership, root, names, unlimited
):
    for path, limit in ("job", 100 * MIB), ("job/step", unlimited):
        (folder := tmp_path / root / path).mkdir(parents=True)
        (folder / names[0]).write_text(f"{limit}\n")
        (folder / names[1]).write_text(f"{70 * MIB}\n")
        (folder / "memory.stat").write_text(f"anon {50 * MIB}\n{names[2]} {20 * MIB}\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(host_memory, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    assert host_memory.available_host_bytes() == 50 * MIB


@pytest.mark.parametrize("neighbours", ["here", "elsewhere"])
def test_ranks_on_one_host_share_its_room(monkeypatch, neighbours):
    """Each of three ranks would fit alone."""
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 3 * MIB)

    def gather(own):
        host, *rest = own
        return [own, *([host if neighbours == "here" else other, *rest] for other in "ab")]

    group = SimpleNamespace(gather=gather, device=torch.device("cpu"))
    weights = torch.zeros(MIB, dtype=torch.uint8)
    stage, storage = Stages(MIB, group), WeightStorage([weights])
    if neighbours == "elsewhere":
        assert len(stage.take("host", weights)) == MIB
        storage.back_up(group)
        return
    for use in lambda: stage.take("host", weights), lambda: storage.back_up(group):
        with pytest.raises(MemoryError, match="no room"):
            use()
