import json
import sys
from pathlib import Path

import pytest

from benchmarks import adapters, workloads
from trainer_bridge import SamplerClient

TINY = Path(adapters.__file__).parent / "models" / "tiny"


@pytest.mark.slow
def test_the_groups_take_turns_at_adapters_of_the_size_asked_for(monkeypatch, capsys):
    generate, policies = SamplerClient.generate, []

    def noted(*arguments, **options):
        groups = generate(*arguments, **options)
        policies.append([group[0].adapter for group in groups])
        return groups

    monkeypatch.setattr(SamplerClient, "generate", noted)
    monkeypatch.setitem(workloads.WORKLOADS, "grpo", workloads.Workload(9, 2, [24] * 3))
    flags = "--adapters", "2", "--rank", "64", "--experts", "--device", "cpu"
    monkeypatch.setattr(sys, "argv", ["adapters", str(TINY), *flags])
    adapters.main()

    sync, base, adapted = map(json.loads, capsys.readouterr().out.splitlines())
    attention, expert = 2 * (64 + 64) + 2 * (64 + 32), (64 + 64) + (32 + 64)
    assert sync["mb"] == round(2 * (attention + 4 * expert) * 64 * 4 / 1e6, 1)
    assert policies[-2:] == [[None] * 3, ["adapter-0", "adapter-1", "adapter-0"]]
    assert base["tokens"] == adapted["tokens"] == 3 * 2 * 24
