"""Asynchronous GRPO: the sampler works on later batches while the trainer learns from this one.

New weights take effect in the middle of rollouts. Each token keeps the log-probability, routes
and version that it was drawn with, so the loss needs no change.
"""

from concurrent.futures import ThreadPoolExecutor

from examples.metrics import timed
from examples.run import options, positive, start


def main(argv: list[str] | None = None) -> None:
    parser = options(__doc__)
    parser.add_argument("--ahead", type=positive, default=1, help="most steps a token may lag")
    args = parser.parse_args(argv)

    # The client closes first, which cancels the calls that the threads are waiting on.
    with ThreadPoolExecutor(args.ahead + 1) as threads, start(args) as run:
        batches = {}
        for step in range(run.learner.steps, args.steps):
            for later in range(step, min(step + args.ahead + 1, args.steps)):
                if later not in batches:
                    batches[later] = threads.submit(run.generate, later)
            seconds: dict[str, float] = {}
            with timed(seconds, "wait"):
                groups, rewards = batches.pop(step).result()
            with timed(seconds, "train"):
                metrics = run.learner.step(groups, rewards)
            with timed(seconds, "sync"):
                run.sync(mode="in_flight")
            run.record(metrics | seconds)


if __name__ == "__main__":
    main()
