"""A checksum over every byte of a Parquet file.

Parquet's own checksums leave out the page headers and the footer. This one lies between the last
row group and the footer, where readers skip it. In the footer's metadata, it would be copied into
every file that another tool derives from this one, and be wrong there.
"""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

# A marker on each side of the CRC-32, so that damage to one does not switch the check off.
_BEFORE, _AFTER = b"moe-sampler crc32:", b":end of crc32"
_RECORD_BYTES = len(_BEFORE) + 4 + len(_AFTER)
_BLOCK_BYTES = 2**24


def add_checksum(path: Path) -> None:
    with path.open("r+b") as file:
        start, footer = _read_footer(file)
        record = _record(file, start, footer)
        file.seek(start)
        file.write(record + footer)


def is_damaged(path: Path) -> bool:
    """False for a file without a checksum, such as one from release 0.1.0 or another tool."""
    with path.open("rb") as file:
        start, footer = _read_footer(file)
        if start < _RECORD_BYTES:
            return False
        file.seek(start - _RECORD_BYTES)
        record = file.read(_RECORD_BYTES)
        if not record.startswith(_BEFORE) and not record.endswith(_AFTER):
            return False
        return record != _record(file, start - _RECORD_BYTES, footer)


def _read_footer(file: BinaryIO) -> tuple[int, bytes]:
    """Its offset and its bytes. A Parquet file ends with the footer's length and "PAR1"."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 8, 0))
    start = size - 8 - int.from_bytes(file.read(4), "little")
    if start < 0:
        return 0, b""
    file.seek(start)
    return start, file.read()


def _record(file: BinaryIO, data_bytes: int, footer: bytes) -> bytes:
    file.seek(0)
    crc = 0
    for offset in range(0, data_bytes, _BLOCK_BYTES):
        crc = zlib.crc32(file.read(min(_BLOCK_BYTES, data_bytes - offset)), crc)
    return _BEFORE + zlib.crc32(footer, crc).to_bytes(4, "little") + _AFTER
