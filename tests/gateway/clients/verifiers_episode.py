"""Two turns through verifiers' TrainClient, joined by its own trace. Takes URL MODEL.

It runs in verifiers' environment, and so imports nothing from this project.
"""

import asyncio
import json
import sys

from renderers import Qwen3RendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.graph import prepare_turn
from verifiers.v1.trace import Trace
from verifiers.v1.types import SamplingConfig, UserMessage


async def main(url, model):
    renderer = Qwen3RendererConfig(thinking_retention="all")
    client = TrainClient(
        TrainClientConfig(base_url=f"{url}/v1", api_key_var="MOE_SAMPLER_TOKEN", renderer=renderer)
    )
    # With what prime-rl adds to every request.
    extra = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": "3"}
    sampling = SamplingConfig(temperature=0.9, max_tokens=10, seed=7, extra_body=extra)
    trace, messages, turns = Trace.model_construct(), [], []
    for question in "how many sheep remain?", "and goats?":
        messages.append(UserMessage(content=question))
        turn = prepare_turn(trace, list(messages))
        response = await client.get_response(ChatDialect(), {"model": model}, sampling, turn=turn)
        tokens = response.tokens
        turns.append(
            {
                "prompt_ids": tokens.prompt_ids,
                "token_ids": tokens.completion_ids,
                "logprobs": tokens.completion_logprobs,
                "routes_from": tokens.routed_experts["start"],
            }
        )
        turn.commit(response)
        messages.append(response.message)
    await client.close()
    [branch] = trace.branches
    print(json.dumps({"turns": turns, "routes": branch.routed_experts.tolist()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
