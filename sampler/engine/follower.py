"""The process of an expert-parallel rank other than 0, started by rank 0 or by torchrun."""

import logging
import signal
import sys
from contextlib import suppress

from sampler.errors import StartupError
from sampler.executor.launch import RankInfo
from sampler.process import configure_logging, follow_parent, without_collections

log = logging.getLogger(__name__)


def follow(rank: RankInfo) -> int:
    """Does what rank 0 announces until it stops, and returns the exit status."""
    with without_collections():
        from sampler.executor.startup import join_ranks, start_rank
        from sampler.executor.watchdog import Watchdog
        from sampler.weight_sync.rank import RankWeights
        from sampler.weight_sync.rank_adapters import RankAdapters

    watchdog = Watchdog(rank)
    try:
        group = join_ranks(rank, watchdog)
        # A supervisor signals all processes, and rank 0 needs this one while it drains.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        options, placement, threads = group.broadcast_object()
        with suppress(StartupError):  # Rank 0 reports it.
            executor = start_rank(rank, watchdog, group, options, placement, threads)
            watchdog.arm(options.rank_timeout)
            weights, adapters = RankWeights(executor.runner), RankAdapters(executor.runner)
            executor.follow(executor.runner, weights, weights.storage, weights.receiver, adapters)
        watchdog.leave()
    except StartupError:
        raise
    except Exception as error:
        log.exception("Rank %d failed", rank.rank)
        raise watchdog.explain(error) from error
    return 0


if __name__ == "__main__":
    configure_logging()
    sys.exit(follow(follow_parent(RankInfo.remove_rendezvous)))
