"""Local search for the plan of least cost. Layers are independent, so each is searched alone.

Shapes: B starting plans, searched as one batch; D devices; E experts; S steps. Loads are in tiles.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sampler.placement.baselines import linear, plan_for
from sampler.placement.cost import curve, tiles
from sampler.placement.records import (
    Floats,
    Ints,
    PlacementError,
    Plan,
    Profile,
    Trace,
    check_together,
)

# A gain below this share of the cost is rounding error, and accepting it could loop forever.
_TOLERANCE = 1e-9


def search(
    trace: Trace,
    profile: Profile,
    *,
    seed: int = 0,
    starts: int | None = None,
    max_steps: int = 256,
    start: Plan | None = None,
    move_microseconds: float = 0.0,
) -> Plan:
    """Swaps and moves experts, within capacity, to lower the cost on the trace.

    The search runs from `starts` plans: `start` (by default linear placement), and randomized
    greedy plans, of which small layers get more by default. The result never costs more than
    `start` on the whole trace. Each expert that leaves its device in `start` is charged
    `move_microseconds`, so only moves that pay for themselves within the trace are made.
    A trace longer than `max_steps` is searched on a random sample of that many steps.
    """
    check_together(trace, profile, start)
    steps, _, experts = trace.counts.shape
    if starts is None:
        starts = min(max(2**14 // experts**2, 4), 128)
    for name, value, least in [
        ("seed", seed, 0),
        ("starts", starts, 1),
        ("max_steps", max_steps, 1),
        ("move_microseconds", move_microseconds, 0),
    ]:
        if not least <= value < np.inf:
            raise PlacementError(f"{name} must be a number from {least} up, not {value}")

    rng = np.random.default_rng(seed)
    # Sample at random, since taking every nth step could alias with a periodic load.
    seen = rng.permutation(steps)[:max_steps]
    devices = np.arange(len(profile.devices))
    work = tiles(trace.counts, profile.tile)
    loads = np.arange(work.sum(axis=2).max() + 1) * profile.tile
    table = np.stack([curve(profile, int(device), loads) for device in devices])

    rows = []
    for index, home in enumerate((start or linear(trace, profile)).device_of_expert):
        fee = (home[:, None] != devices) * move_microseconds / steps
        whole = _Layer(work[:, index].T, table, profile.capacity, fee)
        layer = replace(whole, work=np.ascontiguousarray(whole.work[:, seen]))
        found = layer.descend(np.vstack([home, layer.greedy(starts - 1, rng)]))
        candidates = np.vstack([home, found])
        costs = np.array([whole.cost(row[None])[0] for row in candidates])
        rows.append(candidates[np.argmax(costs <= costs.min() * (1 + _TOLERANCE))])
    return plan_for(trace, profile, np.array(rows))


@dataclass(frozen=True)
class _Layer:
    work: Ints  # [E, S]
    table: Floats  # [D, loads]: microseconds
    capacity: Ints  # [D]
    fee: Floats  # [E, D]: the charge per step for putting an expert on a device

    def _holds(self, ids: Ints) -> NDArray[np.bool_]:
        """[B, E] -> [B, D, E]"""
        holds: NDArray[np.bool_] = ids[:, None, :] == np.arange(len(self.table))[:, None]
        return holds

    def _cells(self, ids: Ints) -> Ints:
        """[B, E] -> [B, D, S]: each device's load, as an index into the flattened table."""
        first = np.arange(len(self.table))[:, None] * self.table.shape[1]
        cells: Ints = first + self._holds(ids) @ self.work
        return cells

    def cost(self, ids: Ints) -> Floats:
        """[B, E] -> [B]: microseconds per step, with fees."""
        slowest: Floats = self.table.take(self._cells(ids)).max(axis=1).mean(axis=1)
        fees: Floats = self.fee[np.arange(len(self.work)), ids].sum(axis=1)
        return slowest + fees

    def greedy(self, count: int, rng: np.random.Generator) -> Ints:
        """[count, E]: busiest experts first, each on the device that finishes first, with noise."""
        experts, devices = self.fee.shape
        each = np.arange(count)
        noise = np.linspace(0.02, 1.0, count)[:, None] ** 2
        weight = self.work.mean(axis=1) * rng.lognormal(0, noise, (count, experts))
        ids = np.empty((count, experts), dtype=np.int64)
        cells = self._cells(np.full_like(ids, -1))
        room = np.tile(self.capacity, (count, 1))
        for expert in np.argsort(-weight, axis=1, kind="stable").T:
            ends = self.table.take(cells + self.work[expert, None]).mean(axis=2)
            ends *= rng.lognormal(0, noise, (count, devices))
            device = ids[each, expert] = np.where(room > 0, ends, np.inf).argmin(axis=1)
            cells[each, device] += self.work[expert]
            room[each, device] -= 1
        return ids

    def descend(self, ids: Ints) -> Ints:
        """[B, E] -> [B, E]: improves each plan until no single swap or move helps."""
        ids, active = ids.copy(), np.arange(len(ids))
        while len(active):
            swept = self._sweep(ids[active])
            changed = (swept != ids[active]).any(axis=1)
            ids[active] = swept
            active = active[changed]
        return ids

    def _sweep(self, ids: Ints) -> Ints:
        """Gives each expert in turn its best swap with a later expert, or its best move."""
        experts, devices = self.fee.shape
        each = np.arange(len(ids))
        cells, costs = self._cells(ids), self.cost(ids)
        room = self.capacity - self._holds(ids).sum(axis=2)
        # Give each device a dummy expert with no load, so that a move is a swap with a dummy.
        ids = np.hstack([ids, np.tile(np.arange(devices), (len(ids), 1))])
        work = np.vstack([self.work, np.zeros_like(cells[0])])
        fee = np.vstack([self.fee, np.zeros((devices, devices))])

        for expert in range(experts):
            partners = np.arange(expert + 1, experts + devices)  # P of them
            here, there = ids[:, expert].copy(), ids[:, partners]  # [B], [B, P]
            shed = work[expert] - work[partners]  # [P, S]

            times = self.table.take(cells)
            before = times.max(axis=1).mean(axis=1, keepdims=True)
            times[each, here] = 0
            after = _max_of_others(times)[each[:, None], there]  # [B, P, S]
            giver, taker = cells[each, here, None] - shed, cells[each[:, None], there]
            taker += shed
            # Only swaps within one device, which are masked below, can overrun the table.
            np.maximum(after, self.table.take(giver, mode="clip"), out=after)
            np.maximum(after, self.table.take(taker, mode="clip"), out=after)

            change = after.mean(axis=2) - before
            change += fee[expert, there] - fee[expert, here, None]
            change += fee[partners, here[:, None]] - fee[partners, there]
            change[there == here[:, None]] = np.inf
            change[:, -devices:][room == 0] = np.inf

            rows = np.flatnonzero(change.min(axis=1) < -_TOLERANCE * costs)
            best = change[rows].argmin(axis=1)
            old, new, partner = here[rows], there[rows, best], partners[best]
            moved = partner >= experts
            cells[rows, old] -= shed[best]
            cells[rows, new] += shed[best]
            room[rows, old] += moved
            room[rows, new] -= moved
            ids[rows, expert] = new
            ids[rows, partner] = np.where(moved, new, old)
        return ids[:, :experts]


def _max_of_others(times: Floats) -> Floats:
    """[B, D, S] -> [B, D, S]: for each device, the time of the slowest other one."""
    top = times.max(axis=1, keepdims=True)
    leads = times == top
    second = np.where(leads, 0, times).max(axis=1, keepdims=True)
    others: Floats = np.where(leads & (leads.sum(axis=1, keepdims=True) == 1), second, top)
    return others
