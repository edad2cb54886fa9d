"""Time a workload as one HTTP request per sample, beside one gRPC call, on random weights.

    python benchmarks/gateway.py MODEL_FOLDER [--layers N] [--repeats N] [--workload NAME] [FLAGS]

MODEL_FOLDER needs only a config.json. FLAGS go to `serve`. All ways run on one server, in turns,
and return logprobs and routes; a time includes decoding those. Each way prints one JSON line.
"""

import argparse
import base64
import http.client
import itertools
import json
import os
import socket
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

# As a script, this finds the checkout without an install; so does the server that it starts.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(ROOT), str(ROOT / "kernels"), str(ROOT / "protos")]
os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[:3], os.environ.get("PYTHONPATH", "")])

from benchmarks import workloads  # noqa: E402
from benchmarks.servers import gpu_name  # noqa: E402
from benchmarks.shapes import shape_name, shortened  # noqa: E402
from benchmarks.workloads import Group  # noqa: E402
from examples.local_sampler import local_sampler  # noqa: E402
from trainer_bridge import SamplerClient  # noqa: E402


def over_grpc(client: SamplerClient, groups: list[Group]) -> int:
    results = client.generate(
        [group.prompt for group in groups],
        n=groups[0].samples,
        max_new_tokens=[group.new_tokens for group in groups],
        ignore_eos=True,
        routes=True,
    )
    return sum(len(rollout.logprobs) for group in results for rollout in group)


def post(port: int, path: str, body: object) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body))
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(response.read().decode())
        return json.load(response)


def sglang_sample(port: int, group: Group) -> int:
    """As slime asks."""
    params = {"max_new_tokens": group.new_tokens, "ignore_eos": True}
    wanted = {"return_logprob": True, "return_routed_experts": True}
    body = {"input_ids": group.prompt, "sampling_params": params, **wanted}
    info = post(port, "/generate", body)["meta_info"]
    tokens = len(info["output_token_logprobs"])
    routes = np.frombuffer(base64.b64decode(info["routed_experts"]), np.int32)
    routes.reshape(len(group.prompt) + tokens - 1, -1)
    return tokens


def vllm_sample(port: int, group: Group) -> int:
    """As verifiers asks, which includes the likeliest token of each draw."""
    params = {"max_tokens": group.new_tokens, "ignore_eos": True, "logprobs": 1}
    body = {"token_ids": group.prompt, "sampling_params": params}
    [choice] = post(port, "/inference/v1/generate", body)["choices"]
    routes = choice["routed_experts"]
    np.frombuffer(base64.b64decode(routes["data"]), routes["dtype"]).reshape(routes["shape"])
    return len(choice["logprobs"]["content"])


def over_http(request: "partial[int]", groups: list[Group]) -> int:
    samples = [group for group in groups for _ in range(group.samples)]
    with ThreadPoolExecutor(len(samples)) as threads:
        return sum(threads.map(request, samples))


def compare(
    client: SamplerClient, port: int, workload: str, repeats: int
) -> list[dict[str, object]]:
    ways = {
        "grpc": partial(over_grpc, client),
        "sglang": partial(over_http, partial(sglang_sample, port)),
        "vllm": partial(over_http, partial(vllm_sample, port)),
    }
    status, seeds = client.status(), itertools.count()
    for way in ways.values():
        way(workloads.warm_up(status.vocab_size, status.max_model_len))
    seconds, work = defaultdict[str, list[float]](list), {}
    for _, (name, way) in itertools.product(range(repeats), ways.items()):
        # New prompts each time, which find the prefix cache cold.
        groups = workloads.groups(workload, status.vocab_size, next(seeds))
        before, start = client.status(), time.perf_counter()
        tokens = way(groups)
        seconds[name].append(time.perf_counter() - start)
        assert tokens == sum(group.samples * group.new_tokens for group in groups)
        after = client.status()
        work[name] = {
            "steps": after.steps - before.steps,
            "computed_tokens": after.computed_tokens - before.computed_tokens,
        }
        print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    return [
        {"way": name, "share_of_grpc": round(min(seconds["grpc"]) / min(times), 3)}
        | workloads.speed(workloads.Run(workload), tokens, times)
        | work[name]
        for name, times in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    one_turn = [name for name, workload in workloads.WORKLOADS.items() if workload.turns == 1]
    parser.add_argument("--workload", choices=one_turn, default="grpo")
    args, serve_flags = parser.parse_known_args()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--random-weights", "--http-port", str(port), "--routed-experts", "object", *serve_flags
    with (
        shortened(args.model, args.layers) as folder,
        local_sampler(folder, *flags) as address,
        SamplerClient(address) as client,
    ):
        gpu = gpu_name() if client.status().device == "cuda" else "none"
        setting = {"model": shape_name(args.model, args.layers), "gpu": gpu}
        for line in compare(client, port, args.workload, args.repeats):
            print(json.dumps(setting | line), flush=True)


if __name__ == "__main__":
    main()
