"""slime's own discovery, rollout, abort and update code. Takes URL MODEL NEW_WEIGHTS.

slime imports Ray, but nothing here starts it. Its SGLangEngine imports two names from SGLang, for
starting a server of its own, and looks up that server's GPU. It gets stand-ins for these three.
"""

import asyncio
import json
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from types import SimpleNamespace
from urllib.parse import urlsplit

import torch.distributed as dist

from tests.gateway.cases import LAYERS, PROMPT, TOP_K, Http
from tests.gateway.sglang_trainer import buckets
from tests.servers import free_port, wait_until

CHECKED = ["host", "port", "node_rank", "enable_memory_saver", "enable_return_routed_experts"]
sys.modules["sglang.srt.server_args"] = SimpleNamespace(ServerArgs=make_dataclass("Args", CHECKED))
sys.modules["sglang.srt.utils"] = SimpleNamespace(kill_process_tree=None)

from slime.backends.sglang_utils import external  # noqa: E402
from slime.backends.sglang_utils.sglang_engine import SGLangEngine  # noqa: E402
from slime.rollout import on_policy_distillation, sglang_rollout  # noqa: E402
from slime.rollout.sglang_streaming_rollout import generate_streaming  # noqa: E402
from slime.utils import accelerator  # noqa: E402
from slime.utils.distributed_utils import init_process_group  # noqa: E402
from slime.utils.http_utils import init_http_client  # noqa: E402
from slime.utils.types import Sample  # noqa: E402

accelerator.resolve_visible_device_id = int


def arguments(url, model):
    address = urlsplit(url)
    off = ["ci_test", "fp16", "offload_rollout", "partial_rollout", "use_distributed_post"]
    sizes = ["sglang_dp_size", "sglang_pp_size", "sglang_ep_size", "num_gpus_per_node"]
    return Namespace(
        **dict.fromkeys(off, False),
        **dict.fromkeys(sizes, 1),
        hf_checkpoint=model,
        seed=0,
        rm_url=f"{url}/generate",
        rollout_external=True,
        rollout_external_engine_addrs=[address.netloc],
        sglang_router_ip=address.hostname,
        sglang_router_port=address.port,
        sglang_server_concurrency=8,
        use_rollout_routing_replay=True,
        num_layers=LAYERS,
        moe_router_topk=TOP_K,
        rollout_temperature=0.9,
        rollout_top_p=1.0,
        rollout_top_k=-1,
        rollout_max_response_len=12,
        rollout_stop=None,
        rollout_stop_token_ids=None,
        rollout_skip_special_tokens=False,
    )


def discover(args):
    external.apply_external_engine_info_to_args(args)
    [info] = external.external_engine_infos_from_args(args)
    engine = SGLangEngine(args, rank=0, base_gpu_id=0, num_gpus_per_engine=info.num_gpus)
    engine.init(**external.external_engine_init_kwargs(info))
    assert engine.health_generate() and args.rollout_num_gpus == 1
    return engine


def describe(sample):
    return {
        "status": sample.status.name,
        "token_ids": sample.tokens[len(PROMPT) :],
        "logprobs": sample.rollout_log_probs,
        "routes": sample.rollout_routed_experts.tolist(),
        "versions": sample.weight_versions,
    }


async def draw(args, generate=sglang_rollout.generate, sample=None, **settings):
    params = sglang_rollout.GenerateState(args).sampling_params | {"sampling_seed": 7, **settings}
    return await generate(args, sample or Sample(prompt="", tokens=list(PROMPT)), params)


async def abort_and_resume(args, http):
    def drawn():
        lines = http.request("/metrics", method="GET").text.splitlines()
        return next(float(s.split()[1]) for s in lines if s.startswith("moe_sampler_generated_tok"))

    before = drawn()
    running = asyncio.create_task(draw(args, max_new_tokens=8000, ignore_eos=True))
    await asyncio.to_thread(wait_until, lambda: drawn() > before + 3)
    await sglang_rollout.abort(args, rollout_id=0)
    aborted = json.loads(json.dumps(describe(sample := await running)))
    await draw(args, sample=sample, max_new_tokens=sample.response_length + 5, ignore_eos=True)
    return {"aborted": aborted, "resumed": describe(sample)}


def broadcast(engine, folder):
    """The steps of slime's UpdateWeightFromDistributed, which itself needs Megatron."""
    port, name = int(free_port()), "slime-pp_0"
    with ThreadPoolExecutor(1) as actor:
        call = actor.submit(engine.init_weights_update_group, "127.0.0.1", port, 1, 2, name, "gloo")
        group = init_process_group("gloo", f"tcp://127.0.0.1:{port}", None, 2, 0, group_name=name)
        call.result()
        engine.pause_generation()
        engine.flush_cache()
        for bucket in buckets(folder):
            names, tensors = zip(*bucket, strict=True)
            facts = names, [t.dtype for t in tensors], [t.shape for t in tensors], name
            call = actor.submit(engine.update_weights_from_distributed, *facts, weight_version="1")
            for tensor in tensors:
                group.broadcast(tensor, 0).wait()
            call.result()
        engine.continue_generation()
        call = actor.submit(engine.destroy_weights_update_group, name)
        dist.destroy_process_group(group)
        call.result()


async def main(url, model, new_weights):
    engine = discover(args := arguments(url, model))
    init_http_client(args)
    results = {"plain": describe(sample := await draw(args))}
    results["streamed"] = describe(await draw(args, generate_streaming))
    teacher = await on_policy_distillation.reward_func(args, sample)
    results["teacher"] = [entry[0] for entry in teacher["meta_info"]["input_token_logprobs"]]
    results |= await abort_and_resume(args, Http(url))

    broadcast(engine, new_weights)
    results["broadcast"] = describe(await draw(args))
    engine.release_memory_occupation()
    engine.resume_memory_occupation(tags=["weights"])
    engine.update_weights_from_disk(model, weight_version="2")
    engine.resume_memory_occupation(tags=["kv_cache", "cuda_graph"])
    assert engine.get_weight_version() == "2"
    print(json.dumps(results | {"from_disk": describe(await draw(args))}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
