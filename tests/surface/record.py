"""Records a release's public surface: `python -m tests.surface.record FILE`, in its checkout.

A recording is never changed. If a test of it fails, the code has broken someone's program.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.servers import wait_until
from tests.surface import describe


def record(folder):
    surface = {
        "trainer_bridge": describe.bridge(),
        "trl": describe.trl_trainer(),
        "back ends": describe.back_end_types(),
        "commands": describe.commands(),
        "wire": describe.wire(),
        "stored files": describe.stored_files(),
    }
    with describe.serve_fixed_model(folder) as server:
        surface["server"], surface["draws"] = describe.lone_server(server), describe.draws(server)
        # This moves the logits far more than another CPU's rounding does, so no draw is a near tie.
        assert describe.draws(server, 0.9999) == surface["draws"] == describe.draws(server, 1.0001)
    with describe.serve_fixed_model(folder, "--replicas", 2) as server:
        assert describe.draws(server) == surface["draws"]
        surface["fleet"] = describe.fleet(server)
    with describe.serve_fixed_model(folder, "--expert-parallel", 2) as server:
        wait_until(lambda: ("rank_speed", "0", "0") in server.metrics())
        surface["ranks"] = describe.metrics(server)
    return surface


def to_json(value, indent=""):
    """One line for each object that holds no other."""
    if not isinstance(value, dict) or not any(isinstance(v, dict) for v in value.values()):
        flat = json.dumps(value)
        if len(flat) < 200 or not isinstance(value, dict):
            return flat
    inner = indent + " "
    rows = [f"{inner}{json.dumps(key)}: {to_json(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(sys.argv[1]).write_text(to_json(record(folder)) + "\n")
