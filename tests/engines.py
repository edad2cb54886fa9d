"""An engine in the test's own process, for cases that need many models or a look inside."""

from contextlib import closing
from queue import SimpleQueue

import numpy as np

from sampler.api import Job
from sampler.engine.core import Engine
from sampler.options import EngineOptions


def start_engine(folder, **options):
    defaults = {"device": "cpu", "kv_tokens": 16384}
    return closing(Engine(EngineOptions(model=str(folder), **defaults | options)))


def run(engine, *requests):
    """The completions of one call, in order."""
    inbox, done = SimpleQueue(), []
    engine.crashed.add_done_callback(lambda crash: inbox.put(crash.result()))
    engine.submit(Job(requests, lambda _, completions: inbox.put(completions)))
    while len(done) < sum(getattr(request, "n", 1) for request in requests):
        if isinstance(delivery := inbox.get(timeout=300), BaseException):
            raise delivery
        done += delivery
    return sorted(done, key=lambda completion: (completion.request_index, completion.sample_index))


def all_routes(completion):
    return np.concatenate([completion.prompt_routes, completion.routes])


def random_tokens(length, seed=0, vocab_size=211):
    return np.random.default_rng([seed, length]).integers(vocab_size, size=length).tolist()
