"""A rank that rank 0 has started."""

import logging
import sys

from sampler.imports import without_collections
from sampler.parallel.launch import child_seat

if __name__ == "__main__":
    seat = child_seat()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    with without_collections():
        from sampler.runtime.ranks.follower import follow

    sys.exit(follow(seat))
