"""A rank's runner. Rank 0's announces each step and duty, and the others then do the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from sampler.errors import RankError
from sampler.parallel.group import SHARED_ERRORS, Group
from sampler.parallel.launch import Seat
from sampler.parallel.shard import Ints, Shard
from sampler.runtime.ranks.messages import digest, encode, plan_fields
from sampler.runtime.runner import Launched, Runner
from sampler.scheduling.plan import StepPlan, StepResult
from sampler_kernels.operands import PAGE

T = TypeVar("T")

_DUTY_TIMEOUTS = 20
"""A duty may copy all of the weights to the host, or capture every graph."""


class RankRunner(Runner):
    @property
    def shard(self) -> Shard:
        assert self.decoder.shard
        return self.decoder.shard

    @property
    def group(self) -> Group:
        return self.shard.group

    def allocate(self, pages: int) -> None:
        """A rank that ran out of memory alone would leave the others waiting in their graphs."""
        if self.device.type == "cuda":
            spec, norm = self.decoder.spec, self.weights.norm
            size = spec.layers * 2 * pages * spec.kv_heads * PAGE * spec.head_dim
            self.group.agree(
                lambda: len(norm.new_empty(size + self.graph_bytes() // norm.itemsize))
            )
            torch.cuda.empty_cache()
        super().allocate(pages)

    def move(self, rank_of_expert: Ints) -> None:
        self.shard.move(rank_of_expert, self.weights.expert_stacks())


class LeadRunner(RankRunner):
    """Use it on the step loop only: the other ranks follow one sequence of messages."""

    seat: Seat
    digests: list[int]
    """Of the results that were read since the last step was announced."""

    def launch(self, plan: StepPlan) -> Launched:
        with self.watched("a step"):
            self.group.announce(encode("step", digests=self.digests, **plan_fields(plan)))
            self.digests = []
            return _Watched(**vars(super().launch(plan)), runner=self)

    def release(self) -> None:
        self.together("release", super().release)

    def restore(self) -> None:
        self.together("restore", super().restore)

    def move(self, rank_of_expert: Ints) -> None:
        move = super().move
        self.together("move", lambda: move(rank_of_expert), rank_of_expert=rank_of_expert)

    def together(self, duty: str, own: Callable[[], T], **arguments: Any) -> T:
        """Runs `own` here, and the method of `Follower` that is named `duty` on the others."""
        with self.watched(duty, _DUTY_TIMEOUTS):
            self.group.announce(encode(duty, **arguments))
            return self.group.agree(own)

    def close(self, orderly: bool) -> None:
        if orderly:
            with suppress(RankError), self.watched("stopping"):
                self.group.announce(encode("stop"))
                super().release()
                self.group.leave()
                self.group.watch.close()
        else:
            self.group.watch.fail("the engine has crashed")
        self.seat.end_children()

    @contextmanager
    def watched(self, task: str, timeouts: int = 1) -> Iterator[None]:
        try:
            with self.group.watch.deadline(task, timeouts):
                yield
        except SHARED_ERRORS:
            raise
        except Exception as error:
            raise self.group.watch.explain(error) from error


@dataclass(frozen=True)
class _Watched(Launched):
    runner: LeadRunner

    def result(self) -> StepResult:
        with self.runner.watched("a step"):
            result = super().result()
        self.runner.digests.append(digest(result))
        return result
