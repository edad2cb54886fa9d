"""Whether a description of the public surface still offers all that a recorded one did.

A description is JSON. An object may gain keys, unless what it gains is `required`. A list is a set
that may grow. Anything else must stay as it is.
"""

import json
from pathlib import Path

RELEASE = Path(__file__).parent / "release-0.1.0.json"


def recorded():
    return json.loads(RELEASE.read_text())


def breaks(old, new, path=""):
    """A line for each difference that could break a program written against `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key not in new:
                yield f"{path}/{key} is gone"
            elif key != "required" or new[key]:  # What was required may become optional.
                yield from breaks(old[key], new[key], f"{path}/{key}")
        for key in new.keys() - old.keys():
            if isinstance(new[key], dict) and new[key].get("required"):
                yield f"{path}/{key} is new and required"
    elif isinstance(old, list) and isinstance(new, list):
        yield from (f"{path} has lost {item!r}" for item in old if item not in new)
    elif old != new:
        yield f"{path} was {old!r} and is now {new!r}"


def assert_kept(part, description):
    found = list(breaks(recorded()[part], description, part))
    assert not found, "\n".join(found)
