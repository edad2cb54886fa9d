"""Runs a fleet of three on loopback under abuse, and checks every rollout against transformers.

Clients generate, score and cancel. A trainer syncs in every mode, other trainers are killed half
way through theirs, and one or two replicas are killed at once, again and again. In between, the
whole server is paused for longer than --replica-timeout. The exit status is 1 on any fault.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from itertools import cycle, islice, product
from multiprocessing.synchronize import Event
from typing import Any

import grpc
import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from benchmarks.servers import VOCAB_SIZE, serving, tiny_model
from trainer_bridge import AsyncSamplerClient, ReplicaStatus, Rollout, SamplerClient, SamplerError

MODELS = 5
"""Version v has the weights of model v % MODELS."""
STOP_TOKEN = 7
MAX_GROWTH = 1.05


def doomed_trainer(address: str, shapes: dict[str, tuple[int, ...]], halfway: Event) -> None:
    """Its weights are all ones, so that a blend with them would show."""

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name in list(shapes)[: len(shapes) // 2]:
            yield name, torch.ones(shapes[name])
        halfway.set()
        time.sleep(3600)

    SamplerClient(address).sync_weights(weights(), bucket_bytes=8192)


class Soak:
    def __init__(self, models: Sequence[Any], address: str, pid: int, args: Any) -> None:
        self.counts: Counter[str] = Counter()
        self.memory: list[tuple[int, int]] = []
        """Of the front end, and of the replica that is never killed."""
        self._models, self._address, self._args = models, address, args
        self._front = psutil.Process(pid)
        self._checker = ThreadPoolExecutor(1)
        self._committed = self._begun = 0
        self._aborts_begun = self._aborts_ended = 0
        self._over = asyncio.Event()

    async def run(self) -> None:
        async with AsyncSamplerClient(self._address) as own, asyncio.TaskGroup() as tasks:
            for index in range(self._args.clients):
                tasks.create_task(self._client(random.Random(f"{self._args.seed}/{index}")))
            tasks.create_task(self._train(own, random.Random(self._args.seed)))
            tasks.create_task(self._watch_memory())
            for victims in islice(cycle([[1, 2], [1]]), self._args.kills):
                period = self._args.seconds / self._args.kills
                await asyncio.gather(asyncio.sleep(period), self._strike(own, victims, period / 3))
            self._over.set()
        async with AsyncSamplerClient(self._address) as own:
            await asyncio.sleep(0.5)
            status = await own.status()
        assert not (status.queued_tokens or status.unread_bytes), status
        kills = [0, self._args.kills, (self._args.kills + 1) // 2]
        assert [(r.rollouts, r.restarts) for r in status.replicas] == [(0, n) for n in kills]
        self.counts["rollouts moved"] = sum(r.moved_rollouts for r in status.replicas)

    async def _goes_on(self, pause: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._over.wait(), pause)
        return not self._over.is_set()

    async def _client(self, rng: random.Random) -> None:
        async with AsyncSamplerClient(self._address) as client:
            while await self._goes_on(rng.expovariate(1 / self._args.pause)):
                prompts = [
                    rng.choices(range(VOCAB_SIZE), k=rng.randint(2, 80))
                    for _ in range(rng.randint(1, 3))
                ]
                await (self._score if rng.random() < 0.1 else self._generate)(client, prompts, rng)

    async def _generate(
        self, client: AsyncSamplerClient, prompts: list[list[int]], rng: random.Random
    ) -> None:
        n, limit, temperature = rng.randint(1, 4), rng.randint(1, 40), rng.choice([0.7, 1.0])
        fate = rng.choices(["read", "close", "deadline"], [8, 1, 1])[0]
        oldest, aborts = self._committed, self._aborts_ended
        rollouts: list[Rollout] = []
        stream = client.stream(
            prompts,
            n=n,
            max_new_tokens=limit,
            temperature=temperature,
            seed=rng.getrandbits(60),
            stop_token_ids=[STOP_TOKEN],
            ignore_eos=True,
            routes=rng.random() < 0.5,
            timeout=rng.uniform(0, 0.3) if fate == "deadline" else 300,
        )
        try:
            async with aclosing(stream):
                async for rollout in stream:
                    rollouts.append(rollout)
                    if fate == "close":
                        break
        except SamplerError as error:
            if fate != "deadline" or error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise

        keys = [(rollout.prompt_index, rollout.sample_index) for rollout in rollouts]
        wanted = set(product(range(len(prompts)), range(n)))
        assert len(set(keys)) == len(keys) and set(keys) <= wanted, f"duplicated: {keys}"
        assert fate != "read" or set(keys) == wanted, f"lost: {wanted - set(keys)}"
        for rollout in rollouts:
            tokens = rollout.token_ids
            ending = "length" if len(tokens) == limit else "abort"
            ending = "stop" if tokens[-1:] == [STOP_TOKEN] else ending
            assert rollout.finish_reason == ending and STOP_TOKEN not in tokens[:-1], rollout
            assert ending != "abort" or self._aborts_begun > aborts, f"aborted unasked: {rollout}"
            assert rollout.prompt_ids == prompts[rollout.prompt_index]
            rows = len(rollout.prompt_ids) + len(tokens) - 1
            assert rollout.routes is None or len(rollout.routes) == rows
        await self._check([(r.prompt_ids + r.token_ids, r) for r in rollouts], temperature, oldest)
        self.counts.update(
            {"calls": 1, "calls cancelled": set(keys) != wanted, "rollouts": len(rollouts)}
        )

    async def _score(
        self, client: AsyncSamplerClient, sequences: list[list[int]], _: random.Random
    ) -> None:
        oldest, aborts = self._committed, self._aborts_ended
        try:
            scores = await client.score(sequences, timeout=300)
        except SamplerError as error:
            if error.code != grpc.StatusCode.ABORTED or self._aborts_begun == aborts:
                raise
        else:
            await self._check(list(zip(sequences, scores, strict=True)), 1.0, oldest)
            self.counts.update({"calls": 1, "scores": len(scores)})

    async def _check(
        self, results: list[tuple[list[int], Any]], temperature: float, oldest: int
    ) -> None:
        """Each result has `logprobs` and `versions` for the last tokens of its sequence."""
        for _, result in results:
            bounded = [oldest, *result.versions, self._begun]
            assert bounded == sorted(bounded), f"stale or unordered versions: {bounded}"
            self.counts["tokens"] += len(result.versions)
            self.counts["rollouts that span a sync"] += len(set(result.versions)) > 1
        for version in {int(version) for _, result in results for version in result.versions}:
            own = [(tokens, result) for tokens, result in results if version in result.versions]
            model, sequences = self._models[version % MODELS], [tokens for tokens, _ in own]
            expected, margins = await asyncio.wrap_future(
                self._checker.submit(_reference, model, sequences, temperature)
            )
            for (tokens, result), row, margin in zip(own, expected, margins, strict=True):
                drawn = row[len(tokens) - 1 - len(result.logprobs) : len(tokens) - 1]
                gap = np.abs(drawn - result.logprobs)[result.versions == version].max()
                if not gap < 1e-3:  # Rounding may decide between two experts that all but tie.
                    assert margin[: len(tokens)].min() < 1e-5, f"off by {gap}: {result}"
                    self.counts["router ties"] += 1

    async def _train(self, client: AsyncSamplerClient, rng: random.Random) -> None:
        shapes = {name: tuple(value.shape) for name, value in self._models[0].state_dict().items()}
        # Forks of a process that has imported torch but opened no channel start at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.soak", "trainer_bridge.sync"])
        while not self._over.is_set():
            mode: Any = rng.choices(["wait", "in_flight", "abort"], [3, 3, 1])[0]
            staging: Any = rng.choice(["host", "kv_pool"])
            self._begun += 1
            self._aborts_begun += mode == "abort"
            model = self._models[self._begun % MODELS]
            self._committed = await client.sync_weights(
                model, mode=mode, staging=staging, delta=rng.random() < 0.3, timeout=300
            )
            assert self._committed == self._begun
            self._aborts_ended = self._aborts_begun
            self.counts["syncs"] += 1
            if self._committed % 3 == 1:
                halfway = context.Event()
                trainer = context.Process(
                    target=doomed_trainer, args=(self._address, shapes, halfway)
                )
                await asyncio.to_thread(trainer.start)
                try:
                    assert await asyncio.to_thread(halfway.wait, 300)
                finally:
                    trainer.kill()
                    await asyncio.to_thread(trainer.join)
                self.counts["trainers killed"] += 1
            await asyncio.sleep(rng.uniform(0, 4))

    async def _strike(self, client: AsyncSamplerClient, victims: list[int], delay: float) -> None:
        """Pauses the whole server; then kills these replicas, and waits until they work again."""

        async def replicas() -> list[ReplicaStatus]:
            await asyncio.sleep(0.02)
            return [(await client.status()).replicas[index] for index in victims]

        await asyncio.sleep(delay)
        job = [*self._front.children(), self._front]
        for process in job:
            process.suspend()
        await asyncio.sleep(self._args.replica_timeout + 2)
        for process in reversed(job):
            process.resume()
        self.counts["pauses"] += 1
        async with asyncio.timeout(300):
            while not any(each.rollouts for each in await replicas()):
                pass
            before = await replicas()
            for process in list(map(self._replica, victims)):
                process.kill()
            self.counts["replicas killed"] += len(victims)
            for index, earlier in enumerate(before):
                while (now := (await replicas())[index]).restarts == earlier.restarts or (
                    now.state != "ready" or not now.rollouts
                ):
                    await asyncio.sleep(0.1)

    async def _watch_memory(self) -> None:
        survivor = self._replica(0)
        while not self._over.is_set():
            self.memory.append((self._front.memory_info().rss, survivor.memory_info().rss))
            await asyncio.sleep(1)

    def _replica(self, index: int) -> psutil.Process:
        return next(child for child in self._front.children() if child.cmdline()[-1] == str(index))


@torch.no_grad()
def _reference(
    model: Any, sequences: list[list[int]], temperature: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each position: the next token's log-probability, and the closest call of any router."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
    margins = []

    def note(router: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        best = (inputs[0].view(*ids.shape, -1) @ router.weight.T).topk(router.top_k + 1).values
        margins.append(best[..., -2] - best[..., -1])

    hooks = [layer.mlp.gate.register_forward_pre_hook(note) for layer in model.model.layers]
    logits = model(ids, use_cache=False).logits[:, :-1] / temperature
    for hook in hooks:
        hook.remove()
    logprobs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return logprobs.numpy(), torch.stack(margins).amin(0).numpy()


def soak(arguments: Sequence[str] | None = None) -> Soak:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="at least")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's, between calls")
    parser.add_argument("--kills", type=int, default=5, help="times that replicas are killed")
    parser.add_argument("--replica-timeout", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    models = [tiny_model(seed) for seed in range(MODELS)]
    with tempfile.TemporaryDirectory() as folder:
        models[0].save_pretrained(folder)
        flags = "--kv-tokens", 8192, "--max-running", 64, "--replica-timeout", args.replica_timeout
        with serving(folder, "--replicas", 3, *flags) as server:
            run = Soak(models, *server, args)
            asyncio.run(run.run())
    return run


def main() -> int:
    run = soak()
    print("No rollout was lost, duplicated, stale or wrong for its version.")
    print(", ".join(f"{count:,} {what}" for what, count in run.counts.items()))
    flat = True
    for name, samples in zip(["front end", "replica 0"], np.array(run.memory).T, strict=True):
        fifths = [statistics.median(part) / 2**20 for part in np.array_split(samples, 5)]
        print(f"{name}, median MiB in each fifth:", *(f"{each:.1f}" for each in fifths))
        flat &= fifths[-1] <= MAX_GROWTH * fifths[1]
    print("Memory is flat." if flat else "Memory grew after the second fifth.")
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
