import pytest

from sampler.errors import StartupError
from sampler.fleet.launch import FleetOptions, launcher, local_configs
from sampler.options import EngineOptions
from tests.servers import failed_start, serve, wait_until_gone
from tests.tiny import save_tiny


def test_each_replica_gets_its_own_run_of_gpus():
    engine = EngineOptions(model="m", device="cuda:3,2,1,0", expert_parallel=2)
    assert [config.engine.device for config in local_configs(2, engine, False)] == [
        "cuda:3,2",
        "cuda:1,0",
    ]
    engine = EngineOptions(model="m", expert_parallel=2)
    assert [config.engine.first_gpu for config in local_configs(3, engine, False)] == [0, 2, 4]


def test_replicas_on_one_gpu_pose_to_nccl_as_different_hosts(monkeypatch):
    def start_child(command, settings, stdout, env):
        hosts.append(env["NCCL_HOSTID"])

    hosts = []
    monkeypatch.setattr("sampler.fleet.processes.start_child", start_child)
    monkeypatch.setenv("NCCL_HOSTID", "own")
    for device in "cuda:0,0", "cuda:0,1":
        engine = EngineOptions(model="m", device=device, kv_tokens=64)
        launch = launcher(FleetOptions(replicas=2), engine, False)
        launch(0), launch(1)
    assert hosts == ["own-replica-0", "own-replica-1", "own", "own"]


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("cuda:0", {}, "must list 2 GPUs"),
        ("cuda:0,0", {}, "need --kv-tokens"),
        ("cpu", {"replica_timeout": 0}, "--replica-timeout must be 1 or more"),
        ("cuda:0,1", {"ray_address": "127.0.0.1:1"}, "Ray assigns the GPUs"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_start(device, options, cause):
    with pytest.raises(StartupError, match=cause):
        launcher(
            FleetOptions(replicas=2, **options), EngineOptions(model="m", device=device), False
        )


def test_a_replica_that_cannot_start_gives_its_reason(tmp_path):
    message = failed_start(tmp_path / "absent", "--replicas", 2)[-1]
    assert message.startswith("moe-sampler serve: replica ") and "absent" in message


def test_replicas_lack_the_operators_token_and_end_when_the_front_end_is_killed(tmp_path):
    save_tiny(tmp_path, "mixtral")
    env = {"MOE_SAMPLER_TOKEN": "correct-horse"}
    with serve(tmp_path, "--replicas", 2, env=env, plain=True, wait=False) as server:
        for index in (0, 1):
            server.wait_for_log(rf"\[replica {index}\] Loading")
        children = server.children()
        assert not any("correct-horse" in child.environ().values() for child in children)
        server.process.kill()
        wait_until_gone(children)
    assert len(children) == 2
