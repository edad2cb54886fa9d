"""The scheduler against a simulated device, whose every output depends on the KV that it reads."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np

from sampler.api import GroupRequest, Job, ScoreRequest
from sampler.cache.kinds import FullCache
from sampler.cache.manager import FREED, KVCacheManager
from sampler.cache.routes import RouteStore
from sampler.scheduling.draft_budget import DraftBudget
from sampler.scheduling.drafts import Drafts, without_rejected
from sampler.scheduling.plan import DraftResult, StepResult
from sampler.scheduling.scheduler import Scheduler

PAGE, VOCABULARY = 4, 6
ONE_GROUP = (FullCache(),)


def fingerprint(version, context):
    """Of a whole context, though it can be carried on from the token before."""
    value = 0
    for token in context:
        value = extend(value, version, token)
    return value


def extend(before, version, token):
    return hash((before, version, token)) % 30_000


class Simulation:
    """The engine's loop. A position's route and logprob fingerprint its whole context.

    `pages` counts those of one group of layers. `accuracy` is the chance that a guess is right.
    """

    def __init__(
        self, pages, max_running=8, max_tokens=16, cache=True, groups=ONE_GROUP,
        drafts=0, accuracy=0.7, costs=None, recurrent=None,
    ):  # fmt: skip
        self.limits, self.groups = (max_running, max_tokens), groups
        pages = pages * len(groups) + (recurrent.reserve if recurrent else 0)
        kv_cache = KVCacheManager(groups, pages, PAGE, RouteStore(PAGE, 1, 1, 2**15), recurrent)
        self.recurrent, self.states = recurrent, {}
        self.drafts = drafts and Drafts(DraftBudget(drafts, costs), kv_cache, max_tokens)
        self.depth, self.accuracy, self.rng, self.accepted = (
            drafts + 1,
            accuracy,
            random.Random(0),
            {},
        )
        self.scheduler = Scheduler(
            kv_cache, max_running=max_running, max_tokens=max_tokens, max_model_len=1000,
            prefix_caching=cache, drafts=self.drafts or None,
        )  # fmt: skip
        # The group that wrote a slot, and its token's position, token, fingerprint and version.
        self.kv = np.full((pages, PAGE, 5), -1)
        self.version, self.drawn, self.in_flight, self.done = 0, [], None, {}

    def submit(self, *requests):
        job = Job(requests, lambda job, completions: self.done[job].extend(completions))
        self.done[job] = []
        self.scheduler.add(job)
        return job

    def step(self):
        step = self.scheduler.schedule()
        launched = step and (
            step,
            self.speculate(step) if step.plan.drafts else self.compute(step.plan),
        )
        self.settle()
        self.in_flight = launched

    def settle(self):
        if self.in_flight:
            self.scheduler.record(*self.in_flight, self.version)
        self.in_flight = None
        self.scheduler.deliver()

    def speculate(self, step):
        """Moves each decode on, fills in its drafts, computes, and checks them."""
        plan, drafts, outcomes, guessed = step.plan, step.plan.drafts, [], []
        tokens, positions, keys = plan.tokens.copy(), plan.positions.copy(), plan.keys.copy()
        slots, width = plan.kv.slots.copy(), drafts.width
        for index, sequence in enumerate(step.drawing[drafts.first_draw :]):
            draw, room = drafts.previous[index], drafts.rooms[index]
            shift = self.accepted[draw] if draw >= drafts.first_drafted else 0
            text = sequence.prompt + sequence.output
            assert [token for token in drafts.tails[index] if token >= 0] == text[-32:]
            text += self.drawn[draw : draw + shift + 1].tolist() if draw >= 0 else []
            assert len(text) - 1 == drafts.starts[index] + shift
            assert min(shift, room - 1) <= drafts.max_shifts[index]
            guesses = self.guess(text, drafts.keys[index, shift:].tolist())
            live = max(min(1 + len(guesses), width, room - shift), 0)
            ahead = np.minimum(shift + np.minimum(np.arange(width), max(live - 1, 0)), room - 1)
            own = index * width + np.arange(width)
            rows = drafts.first_row + own
            tokens[rows] = [text[-1], *guesses, *[0] * width][:width]
            positions[rows] = drafts.starts[index] + ahead
            slots[:, rows] = np.where(np.arange(width) < live, drafts.slots[:, index, ahead], -1)
            keys[drafts.first_draw + own] = drafts.keys[index, ahead]
            outcomes.append([shift, live, 0])
            guessed.append(guesses + [-1] * (self.depth - len(guesses)))
        kv = replace(plan.kv, slots=slots)
        result = self.compute(replace(plan, tokens=tokens, positions=positions, keys=keys, kv=kv))
        for index, (outcome, guesses) in enumerate(zip(outcomes, guessed, strict=True)):
            first, live = drafts.first_draw + index * width, outcome[1]
            outcome[2] = np.cumprod(self.drawn[first : first + live] == guesses[:live]).sum()
            self.accepted[first] = min(outcome[2], live - 1)
        outcome = DraftResult(*np.array(outcomes, np.int32).T, np.minimum(guessed, 0))
        return without_rejected(drafts, result._replace(drafts=outcome))

    def guess(self, text, keys):
        value, guesses = fingerprint(self.version, text), []
        for key in (keys + [0] * self.depth)[: self.rng.randint(0, 4 * self.depth)][: self.depth]:
            wrong = self.rng.random() >= self.accuracy
            guesses.append((key % 997 + value + wrong) % VOCABULARY)
            value = extend(value, self.version, guesses[-1])
        return guesses

    def compute(self, plan):
        """As a layer does, each group writes the KV of all rows before any row attends."""
        assert len(self.scheduler.running) <= self.limits[0] and len(plan.tokens) <= self.limits[1]
        live = plan.kv.slots[0] >= 0
        assert len(np.unique(plan.kv.slots[:, live])) == plan.kv.slots[:, live].size
        assert plan.drafts or plan.kv.slots.min() >= 0
        tokens = [token if token >= 0 else self.drawn[-1 - token] for token in plan.tokens]
        for group, slots in enumerate(plan.kv.slots):
            for slot, position, token in zip(slots, plan.positions, tokens, strict=True):
                if slot >= 0:
                    self.kv.reshape(-1, 5)[slot] = group, position, token, -1, self.version
        rows = zip(np.repeat(plan.kv.offsets, plan.counts), plan.positions, strict=True)
        prints = np.array([self.attend(plan, *row) for row in rows], np.int16)
        if self.recurrent:
            self.recur(plan, tokens, prints.tolist())
        for source, target in plan.kv.copies:
            self.states.pop(target, None)
            self.kv[target] = self.kv[source]
        free = (plan.keys % 997 + prints[plan.draw_rows]) % VOCABULARY
        self.drawn = np.where(plan.targets < 0, free, plan.targets)
        logprobs = -prints[plan.draw_rows].astype(np.float32)
        return StepResult(self.drawn, logprobs, self.drawn, prints[:, None, None])

    def recur(self, plan, tokens, prints):
        """A state is its boundary, the fingerprint there, and a ring of the tokens since."""
        (entries, pages), live = plan.kv.states, plan.kv.slots[0] >= 0
        ring_length, reads, writes = self.recurrent.interval + 2 * (self.depth - 1), {}, []
        for page in plan.kv.slots[0, live] // PAGE:
            self.states.pop(page, None)
        for index, row in enumerate(np.cumsum(plan.counts) - plan.counts):
            tables = [pages[at : at + self.recurrent.pages] for at in entries[index, :, 0]]
            first, boundary, value, ring = plan.positions[row], 0, 0, {}
            end = first + live[row : row + plan.counts[index]].sum()
            if first:
                [(version, boundary, value, kept)] = {
                    self.states[page][i] for i, page in enumerate(tables[0])
                }
                assert (version, boundary) == (self.version, entries[index, 0, 1])
                ring = dict(kept)
                for page in tables[0]:
                    reads.setdefault(page, set()).add(index)
            values = {boundary: value}
            for at in range(boundary, end):
                if at >= first:
                    ring[at % ring_length] = at, tokens[row + at - first]
                assert ring[at % ring_length][0] == at
                values[at + 1] = extend(values[at], self.version, ring[at % ring_length][1])
                assert at < first or values[at + 1] == prints[row + at - first]
            for table, (offset, at), rows in zip(
                tables[1:], entries[index, 1:], [ring, {}], strict=True
            ):
                state = self.version, at, values[at] if offset >= 0 else None, tuple(rows.items())
                writes += [(index, page, {i: state}) for i, page in enumerate(table) if offset >= 0]
        assert len({page for _, page, _ in writes}) == len(writes)
        for index, page, content in writes:
            assert reads.get(page, {index}) == {index} and page not in plan.kv.pages
            self.states[page], self.kv[page] = content, -1

    def attend(self, plan, offset, position):
        """Checks every key that the row sees, and returns its fingerprint."""
        prints, own = set(), []
        for group, kind in enumerate(self.groups):
            first, table = kind.first_visible(position), plan.kv.pages[group, offset:]
            pages = table[first // PAGE : position // PAGE + 1]
            assert FREED not in pages
            keys = self.kv[pages].reshape(-1, 5)[first % PAGE :][: position + 1 - first].tolist()
            value = None if first else 0
            for at, (writer, written_at, token, stored, version) in enumerate(keys, first):
                assert (writer, written_at, version) == (group, at, self.version)
                # Each key follows from the one before it, so all of them are of one sequence.
                value = stored if value is None else extend(value, version, token)
                assert value == stored or at == position
            prints.add(value)
            own.append(pages[-1])
        [value] = prints - {-1}  # A group that sees only the row itself cannot tell.
        self.kv[own, position % PAGE, 3] = value
        return value

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.jobs:
                return self.settle()
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def check_pages(self):
        pool = self.scheduler.kv_cache.pool
        tables = [table for sequence in self.scheduler.running for table in sequence.cache.tables]
        for state in (sequence.cache.state for sequence in self.scheduler.running):
            tables += {id(table): table for table in (state.read, state.write)}.values()
        held = Counter(page for table in tables for page in table if page != FREED)
        assert pool.ref_count == [held[page] for page in range(pool.count)]
        assert pool.num_free == pool.count - len(held)


class Outline(Simulation):
    """For larger runs: it reads no KV, and draws token 0 about once in `rarity` times."""

    def __init__(self, *args, rarity=1000, **options):
        super().__init__(*args, **options)
        self.rarity, self.used_while_waiting = rarity, []

    def compute(self, plan):
        if self.scheduler.waiting and len(plan.tokens) < self.limits[1]:  # Not waiting for rows.
            cache = self.scheduler.kv_cache
            self.used_while_waiting.append(cache.used_tokens / cache.total_tokens)
        tokens, routes = plan.keys % self.rarity, np.zeros((len(plan.tokens), 1, 1), np.int16)
        return StepResult(tokens, np.zeros(len(tokens), np.float32), tokens, routes)


def check_record(request, completion):
    scoring = isinstance(request, ScoreRequest)
    prompt = request.tokens[: request.start] if scoring else request.prompt
    new, versions = completion.token_ids.tolist(), completion.versions.tolist()
    tokens, routes = prompt + new, completion.routes[:, 0, 0].tolist()
    expected = [fingerprint(v, tokens[: len(prompt) + i]) for i, v in enumerate(versions)]
    assert (-completion.logprobs).tolist() == routes == expected
    skipped = request.start - 1 if scoring else request.routes_from
    if new or completion.finish_reason == "length":
        assert completion.prompt_routes.shape == (len(prompt) - 1 - skipped, 1, 1)
    if new:
        before = [fingerprint(versions[0], prompt[:end]) for end in range(1, len(prompt))]
        assert completion.prompt_routes[:, 0, 0].tolist() == before[skipped:]
    if scoring:
        assert len(set(versions)) <= 1
        assert tokens == request.tokens or completion.finish_reason == "abort"
        return
    assert not request.stop_token_ids.intersection(new[:-1])
    if completion.finish_reason == "stop":
        assert new[-1] in request.stop_token_ids
    elif completion.finish_reason == "length":
        assert len(new) == request.max_new_tokens


def random_request(rng):
    # Few distinct prompts, so that prefixes are shared.
    tokens = [(rng.randrange(2) if i % 7 == 6 else i % 3) for i in range(rng.randint(1, 24))]
    if rng.random() < 0.15:
        return ScoreRequest(tokens=tokens, start=rng.choice([1, rng.randint(1, len(tokens))]))
    return GroupRequest(
        prompt=tokens, seed=rng.randrange(99), n=rng.randint(1, 10), routes=True,
        routes_from=rng.choice([0, rng.randrange(len(tokens))]),
        max_new_tokens=rng.choice([0, 1, 2, 9, 24]),
        stop_token_ids=frozenset(rng.sample([5], rng.randrange(2))),
    )  # fmt: skip
