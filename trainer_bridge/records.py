"""Rollouts in Parquet: one row each, one column per field."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sampler_protos.types import Rollout
from trainer_bridge.file_checksum import add_checksum, is_damaged

if TYPE_CHECKING:
    from datasets import Dataset

# A column, not file metadata, so that it survives a filter and a save by other tools.
_VERSION_COLUMN, _VERSION = "format_version", 3
# Version 2 adds these columns, and is written only for rollouts that need them. In a row of
# version 1, columns of these names are the user's.
_TURN_START, _TOP_WIDTH = "turn_start", "num_top_logprobs"
_TOP_ARRAYS = {"top_token_ids": np.int32, "top_logprobs": np.float32}
_ADAPTER = "adapter"  # Version 3 adds this one, in the same way.
_FIELDS = {
    "prompt_ids": pa.list_(pa.int32()),
    "token_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "versions": pa.list_(pa.int64()),
    "support_sizes": pa.list_(pa.int32()),
    "text": pa.string(),
    "finish_reason": pa.string(),
    "error": pa.string(),
    "temperature": pa.float64(),
    "top_p": pa.float64(),
    "top_k": pa.int64(),
    "seed": pa.uint64(),
    "prompt_index": pa.int64(),
    "sample_index": pa.int64(),
    "cached_tokens": pa.int64(),
    "requested_tokens": pa.int64(),
}
_OPTIONAL_FIELDS = {"requested_tokens"}  # The first files of version 1 lack these.
_ARRAYS = {"logprobs": np.float32, "versions": np.int64, "support_sizes": np.int32}
# Arrow counts a column's elements in 32 bits, which a few thousand long routes would overflow.
_ROWS_PER_GROUP = 64


def save_rollouts(
    path: str | os.PathLike[str],
    rollouts: Iterable[Rollout],
    *,
    columns: Mapping[str, Sequence[Any]] | None = None,
) -> None:
    """Write a file, whole or not at all. `columns` adds a value per rollout, such as a reward."""
    path, rollouts, columns = Path(path), list(rollouts), columns or {}
    if any(isinstance(rollout, list) for rollout in rollouts):
        raise TypeError("save_rollouts takes rollouts, not groups: [r for g in groups for r in g]")
    top = _top_columns(rollouts)
    version = 2 if top or any(rollout.turn_start for rollout in rollouts) else 1
    version = 3 if any(rollout.adapter for rollout in rollouts) else version
    data = {_VERSION_COLUMN: pa.array([version] * len(rollouts), pa.int32())}
    if version >= 2:
        data[_TURN_START] = pa.array([rollout.turn_start for rollout in rollouts], pa.int64())
    if version >= 3:
        data[_ADAPTER] = pa.array([rollout.adapter for rollout in rollouts], pa.string())
    for name, kind in _FIELDS.items():
        data[name] = pa.array([getattr(rollout, name) for rollout in rollouts], kind)
    data["routes"] = _routes_column(rollouts)
    data |= top
    for name, values in columns.items():
        if name in data or (version >= 2 and name == _TOP_WIDTH):
            raise ValueError(f"the column name {name!r} is taken by the format")
        if len(values) != len(rollouts):
            raise ValueError(f"{name!r} has {len(values)} values for {len(rollouts)} rollouts")
        data[name] = pa.array(values.tolist() if hasattr(values, "tolist") else values)

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        pq.write_table(
            pa.table(data),
            partial,
            row_group_size=_ROWS_PER_GROUP,
            compression="zstd",
            write_page_checksum=True,
        )
        add_checksum(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_rollouts(source: "str | os.PathLike[str] | Dataset") -> list[Rollout]:
    """Read a file, a folder of files in name order, or what is left of a loaded data set."""
    if isinstance(source, str | os.PathLike):
        tables = _read(Path(source))
    else:
        tables = {"the data set": _checked(source.with_format("arrow")[:], "the data set")}
    rollouts: list[Rollout] = []
    for origin, table in tables.items():
        try:
            rollouts += _rollouts(table)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise ValueError(f"{origin} holds a malformed rollout: {error}") from error
    return rollouts


def load_rollout_dataset(path: str | os.PathLike[str]) -> "Dataset":
    """Read a file or a folder of files into memory, with any added columns."""
    from datasets import Dataset

    return Dataset(pa.concat_tables(_read(Path(path)).values(), promote_options="permissive"))


def _routes_column(rollouts: list[Rollout]) -> Any:
    shapes = {rollout.routes.shape[1:] for rollout in rollouts if rollout.routes is not None}
    if not shapes:
        return pa.nulls(len(rollouts))
    if len(shapes) > 1:
        raise ValueError(f"the rollouts' routes come from different models: {sorted(shapes)}")
    layers, top_k = shapes.pop()
    kind = pa.list_(pa.list_(pa.list_(pa.int16(), top_k), layers))

    def row(routes: Any) -> Any:
        if routes is None:
            return pa.nulls(1, kind)
        experts = pa.FixedSizeListArray.from_arrays(pa.array(routes.ravel(), pa.int16()), top_k)
        positions = pa.FixedSizeListArray.from_arrays(experts, layers)
        return pa.ListArray.from_arrays([0, len(routes)], positions)

    return pa.chunked_array([row(rollout.routes) for rollout in rollouts], kind)


def _top_columns(rollouts: list[Rollout]) -> dict[str, Any]:
    widths = [None if r.top_logprobs is None else r.top_logprobs.shape[1] for r in rollouts]
    if not any(widths):
        return {}

    def row(values: Any, dtype: type) -> Any:
        if values is None:
            return pa.nulls(1, pa.list_(pa.list_(pa.from_numpy_dtype(dtype))))
        offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        tokens = pa.ListArray.from_arrays(offsets, np.asarray(values, dtype).ravel())
        return pa.ListArray.from_arrays([0, len(values)], tokens)

    return {_TOP_WIDTH: pa.array(widths, pa.int32())} | {
        name: pa.chunked_array([row(getattr(rollout, name), dtype) for rollout in rollouts])
        for name, dtype in _TOP_ARRAYS.items()
    }


def _read(path: Path) -> dict[str, Any]:
    """Tables by file name."""
    files = sorted(path.glob("*.parquet")) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(f"{path} holds no .parquet file")
    return {str(file): _checked(_read_file(file), str(file)) for file in files}


def _read_file(file: Path) -> Any:
    if is_damaged(file):
        raise ValueError(f"{file} is damaged: its checksum does not match")
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as reader:
            batches = reader.iter_batches(_ROWS_PER_GROUP)
            table = pa.Table.from_batches(batches, reader.schema_arrow)
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{file} is not a whole Parquet file: {error}") from error
    return table


def _checked(table: Any, origin: str) -> Any:
    needed = {_VERSION_COLUMN, "routes", *_FIELDS} - _OPTIONAL_FIELDS
    if _VERSION_COLUMN in table.column_names:
        version = max(table[_VERSION_COLUMN].drop_null().unique().to_pylist(), default=1)
        if version > _VERSION:
            raise ValueError(
                f"{origin} has rollout format {version}; this release reads up to {_VERSION}"
            )
        needed |= {_TURN_START} if version >= 2 else set()
        needed |= {_ADAPTER} if version >= 3 else set()
    if missing := needed - set(table.column_names):
        raise ValueError(f"{origin} holds no rollouts: it lacks {', '.join(sorted(missing))}")
    return table


def _rollouts(table: Any) -> Iterable[Rollout]:
    names = [
        name
        for name in (_VERSION_COLUMN, _TURN_START, _TOP_WIDTH, _ADAPTER, *_FIELDS)
        if name in table.column_names
    ]
    rows = zip(table.select(names).to_pylist(), table["routes"], strict=True)
    for index, (row, routes) in enumerate(rows):
        turn_start, k = row.pop(_TURN_START, None), row.pop(_TOP_WIDTH, None)
        if (version := row.pop(_VERSION_COLUMN)) != 3:
            row.pop(_ADAPTER, None)
        if version in (2, 3):
            row[_TURN_START] = int(turn_start)
            for name, kind in _TOP_ARRAYS.items() if k else ():
                values = table[name][index].values.flatten().to_numpy()
                row[name] = values.astype(kind).reshape(-1, int(k))
        for name, dtype in _ARRAYS.items():
            if row[name] is not None:
                row[name] = np.array(row[name], dtype)
        yield Rollout(**row, routes=_routes_array(routes.values) if routes.is_valid else None)


def _routes_array(positions: Any) -> Any:
    experts = positions.flatten()
    # Tools such as pandas save the fixed-size lists back as ordinary ones.
    layers = getattr(positions.type, "list_size", None) or len(positions[0])
    top_k = getattr(experts.type, "list_size", None) or len(experts[0])
    return experts.flatten().to_numpy().astype(np.int16).reshape(-1, layers, top_k)
