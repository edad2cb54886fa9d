"""Reads and writes TRACE.npz, PROFILE.json and PLAN.json. Every refusal names the file."""

import io
import json
import os
import reprlib
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from sampler.placement.records import Device, PlacementError, Plan, Profile, Rest, Trace

VERSION = 1

T = TypeVar("T")


def read_trace(path: str | Path) -> Trace:
    root = _open(path, "trace", "an .npz archive", _parse_npz)
    counts = np.asarray(root["counts"].value)
    return Trace(counts=counts, model=root.optional("model", _Field.text), source=root.source)


def read_profile(path: str | Path) -> Profile:
    root = _open(path, "profile", "JSON", _parse_json)
    devices = tuple(
        Device(
            name=device["name"].text(),
            max_experts=device["max_experts"].integer(),
            microseconds=tuple(time.number() for time in device["microseconds"].items()),
        )
        for device in root["devices"].items()
    )
    return Profile(
        tile=root["tile"].integer(),
        load=tuple(load.integer() for load in root["load"].items()),
        devices=devices,
        noise=root.optional("noise", _Field.number),
        rest=root.optional("rest", _read_rest),
        model=root.optional("model", _Field.text),
        source=root.source,
    )


def _read_rest(rest: "_Field") -> Rest:
    return Rest(
        context=rest["context"].integer(),
        sequences=tuple(count.integer() for count in rest["sequences"].items()),
        microseconds=rest["microseconds"].number(),
        equal_microseconds=rest["equal_microseconds"].number(),
    )


def read_plan(path: str | Path) -> Plan:
    root = _open(path, "plan", "JSON", _parse_json)
    layers = root["device_of_expert"].items()
    ids = [[device.integer() for device in layer.items()] for layer in layers]
    for layer, row in zip(layers, ids, strict=True):
        if len(row) != len(ids[0]):
            layer.refuse(f"has {len(row)} experts, but the first layer has {len(ids[0])}")
    return Plan(
        device_of_expert=np.array(ids, dtype=np.int64),
        num_devices=root.optional("num_devices", _Field.integer),
        model=root.optional("model", _Field.text),
        source=root.source,
    )


def write_trace(path: str | Path, trace: Trace) -> None:
    archive = io.BytesIO()
    np.savez_compressed(archive, **_fields(model=trace.model, counts=trace.counts.astype(np.int32)))
    write_whole(path, archive.getvalue())


def write_profile(path: str | Path, profile: Profile) -> None:
    devices = [asdict(device) for device in profile.devices]
    _write_json(
        path,
        model=profile.model,
        tile=profile.tile,
        load=profile.load,
        devices=devices,
        noise=profile.noise,
        rest=profile.rest and asdict(profile.rest),
    )


def write_plan(path: str | Path, plan: Plan) -> None:
    ids = plan.device_of_expert.tolist()
    _write_json(path, model=plan.model, num_devices=plan.num_devices, device_of_expert=ids)


def write_whole(path: str | Path, content: bytes) -> None:
    """Replaces a file in one step, so that a failed write leaves the old one."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # a pipe or a terminal cannot be replaced
            target.write_bytes(content)
            return
        target = target.resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PlacementError(f"cannot write {path}: {error.strerror}") from error


def check_output(path: Path, *inputs: Path) -> None:
    """Refuses, before any long work, an output that cannot be written or would destroy an input."""
    if path.is_dir():
        raise PlacementError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise PlacementError(f"cannot write {path}: there is no folder {path.parent}")
    if path.resolve() in [other.resolve() for other in inputs]:
        raise PlacementError(f"cannot write {path}: it is also an input")


@dataclass(frozen=True)
class _Field:
    """A parsed value that knows where it came from."""

    value: Any
    source: str
    name: str = ""

    def refuse(self, problem: str) -> NoReturn:
        raise PlacementError(f"{self.source}: {self.name or 'the file'} {problem}")

    def _expect(self, holds: bool, what: str) -> None:
        if not holds:
            self.refuse(f"must be {what}, not {reprlib.repr(self.value)}")

    def __getitem__(self, key: str) -> "_Field":
        self._expect(isinstance(self.value, dict), "an object")
        if key not in self.value:
            self.refuse(f"has no {key!r}; it has {reprlib.repr(list(self.value))}")
        return _Field(self.value[key], self.source, f"{self.name}.{key}".lstrip("."))

    def optional(self, key: str, read: "Callable[[_Field], T]") -> T | None:
        self._expect(isinstance(self.value, dict), "an object")
        return None if self.value.get(key) is None else read(self[key])

    def items(self) -> "list[_Field]":
        self._expect(isinstance(self.value, list), "a list")
        return [_Field(item, self.source, f"{self.name}[{i}]") for i, item in enumerate(self.value)]

    def text(self) -> str:
        self._expect(isinstance(self.value, str), "text")
        return str(self.value)

    def number(self) -> float:
        self._expect(type(self.value) in (int, float), "a number")
        self._expect(abs(self.value) < 1e12, "finite and below 1e12")
        return float(self.value)

    def integer(self) -> int:
        self._expect(self.number().is_integer(), "a whole number")
        return int(self.value)


def _open(path: str | Path, kind: str, form: str, parse: Callable[[bytes], Any]) -> _Field:
    source = f"{kind} {path}"
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise PlacementError(f"{source}: {error.strerror}") from error
    try:
        root = _Field(parse(content), source)
    except Exception as error:  # zipfile, zlib and numpy raise a dozen kinds on a damaged archive
        raise PlacementError(f"{source}: cannot be read as {form}: {error}") from error
    version = root.optional("version", _Field.integer)
    if version not in (None, VERSION):
        root.refuse(f"has version {version}, but this moe-sampler reads only version {VERSION}")
    return root


def _parse_json(content: bytes) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{key!r} appears twice")
        return dict(pairs)

    return json.loads(content, object_pairs_hook=without_repeats)


def _parse_npz(content: bytes) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
        # Do not load unknown fields, so that one which holds a pickle is no error.
        fields: dict[str, Any] = dict.fromkeys(archive)
        for key in fields.keys() & {"version", "model", "counts"}:
            fields[key] = archive[key] if key == "counts" else np.asarray(archive[key]).tolist()
    return fields


def _fields(**fields: Any) -> dict[str, Any]:
    return {"version": VERSION} | {key: value for key, value in fields.items() if value is not None}


def _write_json(path: str | Path, **fields: Any) -> None:
    text = json.dumps(_fields(**fields), default=np.generic.item)
    write_whole(path, f"{text}\n".encode())
