"""Reads the two columns of a set of problems from a file, or from a data set."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

Columns = tuple[str, str]
"""The names of the question and the answer. A dot leads into a nested record."""


class Row(NamedTuple):
    where: str
    """For error messages."""
    question: Any
    answer: Any


def read_rows(source: str, choices: list[Columns], split: str) -> Iterator[Row]:
    """Takes the first of `choices` that the data has, whatever the case of its names."""
    path, choices = Path(source), [(_plain(first), _plain(second)) for first, second in choices]
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, choices)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(path, choices)
    if suffix == ".parquet":
        import pyarrow.parquet as pq

        return _arrow_rows(pq.read_table(path), choices)
    if path.is_file():
        raise ValueError("the file name must end in .jsonl, .json, .csv, .tsv or .parquet")
    from datasets import load_dataset

    data = load_dataset(*source.split(":", 1), split=split)
    return _arrow_rows(data.with_format("arrow")[:], choices)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _choose(choices: list[Columns], present: Iterable[str]) -> Columns:
    names = set(map(_plain, present))
    return next((choice for choice in choices if set(choice) <= names), choices[0])


def _place(name: str, present: list[str], where: str) -> int:
    places = [place for place, column in enumerate(present) if _plain(column) == name]
    if len(places) != 1:
        raise ValueError(f"{where} needs one column {name!r}, but has {present}; see --columns")
    return places[0]


def _fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")


def _json_rows(path: Path, choices: list[Columns]) -> Iterator[Row]:
    """Not through `datasets`, which gives each column one type and reads some text as dates."""
    for where, record in _json_records(path.read_text(encoding="utf-8-sig")):
        if not isinstance(record, dict):
            raise ValueError(f"{where} is not one JSON object")
        fields = list(_fields(record))
        present = [name for name, _ in fields]
        choices = [_choose(choices, present)]
        yield Row(where, *(fields[_place(name, present, where)][1] for name in choices[0]))


def _json_records(text: str) -> Iterator[tuple[str, Any]]:
    """An array, or one record on each line. Both are saved under either suffix."""
    if text.lstrip().startswith("["):
        yield from ((f"row {number}", record) for number, record in enumerate(json.loads(text), 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not one JSON object: {error.msg}") from error


def _arrow_rows(table: Any, choices: list[Columns]) -> Iterator[Row]:
    while (flat := table.flatten()).column_names != table.column_names:
        table = flat
    present = table.column_names
    places = [_place(name, present, "row 1") for name in _choose(choices, present)]
    for number, values in enumerate(zip(*(_values(table[at]) for at in places), strict=True), 1):
        yield Row(f"row {number}", *values)


def _values(column: Any) -> list[Any]:
    import pyarrow as pa
    from datasets import Dataset

    if column.type in (pa.float16(), pa.float32()):
        return [_as_written(value) for value in column.to_numpy()]
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        # `datasets` stores messages that differ in their fields as JSON, and decodes them.
        return list(Dataset(pa.table({"value": column}))[:]["value"])
    return list(column.to_pylist())


def _as_written(value: np.floating[Any]) -> float:
    """0.1 for the float32 that is nearest to it. A whole number of many digits stays exact."""
    exact, shortest = float(value), float(str(value))
    is_round = float(f"{exact:.{np.finfo(value.dtype).precision}g}") == shortest
    return exact if exact.is_integer() and not is_round else shortest


def _csv_rows(path: Path, choices: list[Columns]) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
    skipped, mark, header, names = _csv_header(lines, choices)
    question, answer = (_place(name, header, f"line {skipped}") for name in names)
    reader = csv.reader(lines[skipped:], delimiter=mark, skipinitialspace=True, strict=True)
    try:
        rows = [
            (f"line {skipped + reader.line_num}", cells)
            for cells in reader
            if "".join(cells).strip() and cells != header
        ]
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}: a missing quote?") from error

    # Some programs end every row with a delimiter, so empty cells past the header are no fault.
    # But a row that is longer than the others may have had a cell split, and the rest moved right.
    lengths = [len(cells) for _, cells in rows if not _has_thousands(cells[answer : answer + 2])]
    usual = mode(lengths or [len(header)])
    for where, cells in rows:
        padded = cells + [""] * (len(header) + 1)
        pair = [cell.strip() for cell in padded[answer : answer + 2]]
        number_follows = re.fullmatch(r"-?[\d.]+", pair[1])
        text_follows = question + 1 != answer and padded[question + 1].strip()
        is_long = len(cells) > max(usual, len(header))
        if "".join(cells[len(header) :]).strip() or (is_long and (number_follows or text_follows)):
            raise ValueError(f"{where} has more cells than the header: a missing quote?")
        is_unnamed = not "".join(header[answer + 1 : answer + 2]).strip()
        is_split = number_follows if is_unnamed else len(cells) > usual and _has_thousands(pair)
        if mark == "," and is_split:
            raise ValueError(
                f"{where}: {','.join(pair)} may be one number: drop its comma, or give every "
                "column a name and every row all its cells"
            )
        if mark == ";":
            _check_decimal_mark(pair[0], where)
        yield Row(where, padded[question], padded[answer])


def _check_decimal_mark(answer: str, where: str) -> None:
    """Files with semicolons come from locales that swap the point and the comma."""
    if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", answer):
        raise ValueError(f"{where}: the answer's point may separate thousands; drop it, or add a 0")
    if re.fullmatch(r"-?\d+,\d+", answer):
        raise ValueError(f"{where}: write the answer {answer!r} as a number like -1234.5")


def _has_thousands(cells: list[str]) -> bool:
    return bool(re.fullmatch(r"-?\d{1,3},\d{3}(\.\d+)?", ",".join(cells)))


def _csv_header(lines: list[str], choices: list[Columns]) -> tuple[int, str, list[str], Columns]:
    """The first line that names both columns: its number, delimiter and cells, and the names."""
    for names in choices:
        for number, line in enumerate(lines, 1):
            for mark in ",;\t|" if names[0] in line.casefold().replace('""', '"') else "":
                cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
                if set(names) <= set(map(_plain, cells)):
                    return number, mark, cells, names
    raise ValueError(f"no header line names the columns {' and '.join(choices[0])}; see --columns")
