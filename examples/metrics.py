"""A line of metrics per step, on the screen and in metrics.jsonl, and their plot."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


class Metrics:
    def __init__(self, folder: Path, *, keep_steps: int = 0) -> None:
        """Keeps the file's first `keep_steps` lines: later ones were lost with their weights."""
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "metrics.jsonl"
        kept = (
            self.path.read_text().splitlines(keepends=True)[:keep_steps]
            if keep_steps and self.path.exists()
            else []
        )
        self.path.write_text("".join(kept))
        self.rows: list[dict[str, float]] = [json.loads(line) for line in kept]

    def log(self, row: dict[str, float]) -> None:
        self.rows.append(row)
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)
        cells = (f"{k} {v if isinstance(v, int) else format(v, '.3g')}" for k, v in row.items())
        print(*cells, sep="  ", flush=True)

    def plot(self) -> None:
        if not find_spec("matplotlib"):
            print("No plot: matplotlib is not installed")
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 3.5), layout="constrained")
        phases = sorted({name for row in self.rows for name in row if name.endswith("_seconds")})
        rewards = sorted({name for row in self.rows for name in row if name.startswith("reward")})
        panels = {"Mean reward": rewards, "Sampler-to-trainer KL": ["kl"], "Time": phases}
        for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for name in names:
                rows = [row for row in self.rows if name in row]
                axes.plot([row["step"] for row in rows], [row[name] for row in rows], label=name)
            axes.set(title=title, xlabel="step")
            axes.legend()
        figure.savefig(self.path.with_name("curve.png"))


@contextmanager
def timed(row: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    row[f"{phase}_seconds"] = time.perf_counter() - start
