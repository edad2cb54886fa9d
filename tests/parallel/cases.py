import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sampler.cli.main import main
from tests.engines import random_tokens
from tests.servers import free_port, wait_until

PROMPTS = [random_tokens(length) for length in (1, 9, 70)]
KINDS_OF_ATTENTION = ["qwen3_moe", "qwen3_5_moe_text", "glm4_moe_lite"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def torchrun(ranks, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [*launcher, *map(str, program)]


def write_plan(path, device_of_expert, **fields):
    path.write_text(json.dumps({"device_of_expert": device_of_expert, **fields}))
    return path


def cli(server, command, *flags):
    return main([command, "--address", server.address, *map(str, flags)])


def move(server, folder, device_of_expert, *flags):
    return cli(server, "move", "--plan", write_plan(folder / "next.json", device_of_expert), *flags)


def live_plan(server, folder, *flags):
    assert cli(server, "move", "--save", folder / "live.json", *flags) == 0
    return json.loads((folder / "live.json").read_text())["device_of_expert"]


def generate(client, **options):
    options = {"n": 2, "max_new_tokens": 5, "seed": 3, "ignore_eos": True, **options}
    return flat(client.generate(PROMPTS, routes=True, timeout=300, **options))


def flat(groups):
    return [rollout for group in groups for rollout in group]


@contextmanager
def generating(client):
    """The future of long rollouts that are under way, and are aborted when the block ends."""
    before = client.status().generated_tokens
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(generate, client, max_new_tokens=1900)
        wait_until(lambda: client.status().generated_tokens > before + 12)
        try:
            yield future
        finally:
            if not future.done():
                client.abort()
