"""Word problems with a number for an answer, from the hub or a file, and their reward.

`python -m examples.problems FILE` prints what a file is read as.
"""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

# Where a row is, for error messages, and its (column, value) pairs.
Row = tuple[str, Iterable[tuple[str, Any]]]

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    question: str
    answer: Decimal

    def reward(self, completion: str) -> float:
        """1 if the completion's last number is the answer."""
        numbers = NUMBER.findall(completion.replace("\N{MINUS SIGN}", "-"))
        return float(bool(numbers) and Decimal(numbers[-1].replace(",", "")) == self.answer)


def read_problems(
    source: str, columns: Iterable[str] = ("question", "answer"), split: str = "train"
) -> list[Problem]:
    """`source` is a JSONL, CSV or Parquet file, or a data set's NAME or NAME:CONFIG."""
    path, names = Path(source), [_plain(name) for name in columns]
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        rows = _json_rows(path)
    elif suffix in (".csv", ".tsv"):
        rows = _csv_rows(path, names)
    elif suffix == ".parquet":
        rows = _numbered(pq.read_table(path).to_pylist())
    elif path.is_file():
        raise ValueError(f"{source}: the file name must end in .jsonl, .csv, .tsv or .parquet")
    else:
        from datasets import load_dataset

        rows = _numbered(load_dataset(*source.split(":", 1), split=split))
    try:
        problems = [_problem(row, names) for row in rows]
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: save it as UTF-8") from error
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    if not problems:
        raise ValueError(f"{source} holds no problems")
    return problems


def _plain(name: str) -> str:
    return name.strip().casefold()


def _numbered(records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    return ((f"row {number}", record.items()) for number, record in enumerate(records, 1))


def _json_rows(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    pairs = json.loads(line).items()
                except (json.JSONDecodeError, AttributeError) as error:
                    raise ValueError(f"line {number} is not one JSON object") from error
                yield f"line {number}", pairs


def _csv_rows(path: Path, names: list[str]) -> Iterator[Row]:
    """The header is the first line that names both columns, and it settles the delimiter."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
    skipped = 0
    for line in lines:
        skipped += 1
        headers = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            for mark in ",;\t|"
        }
        if marks := [m for m, cells in headers.items() if set(names) <= set(map(_plain, cells))]:
            break
    else:
        raise ValueError(f"no header line names the columns {' and '.join(names)}; see --columns")
    header = headers[marks[0]]
    reader = csv.reader(lines[skipped:], delimiter=marks[0], skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            where = f"line {skipped + reader.line_num}"
            if "".join(cells[len(header) :]).strip():
                raise ValueError(f"{where} has more cells than the header: a missing quote?")
            if "".join(cells).strip() and cells != header:
                pairs = list(zip(header, cells + [""] * len(header), strict=False))
                # Files with semicolons come from locales where a point separates thousands.
                if marks[0] == ";" and any(
                    _plain(name) == names[1]
                    and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell.strip())
                    for name, cell in pairs
                ):
                    raise ValueError(
                        f"{where}: the answer's point may separate thousands; drop it, or add a 0"
                    )
                yield where, pairs
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}: a missing quote?") from error


def _problem(row: Row, names: list[str]) -> Problem:
    where, pairs = row[0], list(row[1])
    values = []
    for name in names:
        found = [value for column, value in pairs if _plain(column) == name]
        if len(found) != 1:
            present = [column for column, _ in pairs]
            raise ValueError(f"{where} needs one column {name!r}, but has {present}; see --columns")
        if not isinstance(found[0], str | int | float | Decimal) or not str(found[0]).strip():
            raise ValueError(f"{where} has no text or number as its {name}: {found[0]!r}")
        values.append(str(found[0]).strip().replace("\r\n", "\n"))
    if _plain(values[0]).rstrip(":") in ("total", "grand total", "sum"):
        raise ValueError(f"{where} is a row of totals, not a problem: remove it")

    # GSM8K ends a worked solution with "#### 1,080". Elsewhere a comma may be a decimal point.
    _, marker, answer = values[1].rpartition("####")
    answer = answer.strip().replace("\N{MINUS SIGN}", "-")
    if marker and NUMBER.fullmatch(answer):
        answer = answer.replace(",", "")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", answer):
        raise ValueError(f"{where}: write the answer {answer[-40:]!r} as a number like -1234.5")
    return Problem(values[0], Decimal(answer))


if __name__ == "__main__":
    try:
        for problem in read_problems(sys.argv[1]):
            print(f"{problem.answer.normalize():f}\t{problem.question!a}")
    except (ValueError, OSError) as error:
        sys.exit(str(error))
