"""GRPO on GSM8K or your own problems: generate, train, sync, in turn."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from examples.metrics import timed
from examples.run import Run, options, start


def main(argv: list[str] | None = None) -> None:
    parser = options(__doc__)
    parser.add_argument("--sleep", action="store_true", help="train in the sampler's GPU memory")
    args = parser.parse_args(argv)

    with start(args) as run:
        for step in range(run.learner.steps, args.steps):
            seconds: dict[str, float] = {}
            with timed(seconds, "generate"):
                groups, rewards = run.generate(step)
            with timed(seconds, "train"), sampler_asleep(run) if args.sleep else nullcontext():
                metrics = run.learner.step(groups, rewards)
            with timed(seconds, "sync"):
                run.sync()
            run.record(metrics | seconds)


@contextmanager
def sampler_asleep(run: Run) -> Iterator[None]:
    with run.main_process_alone() as is_main:
        if is_main:
            run.client.sleep()
    yield
    torch.cuda.empty_cache()
    with run.main_process_alone() as is_main:
        if is_main:
            run.client.wake()


if __name__ == "__main__":
    main()
