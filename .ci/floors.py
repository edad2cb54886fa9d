"""Prepares FOLDER/venv for `make test-floors`: `python .ci/floors.py FOLDER`.

Writes FOLDER/requirements.txt, with the oldest version that pyproject.toml allows of each
dependency, and lets the venv import this interpreter's torch and Triton.
"""

import sys
import sysconfig
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

EXTRAS = ["examples", "ray", "trl"]
REUSED = {"torch", "triton"}
REUSED_FOLDERS = ["torch*", "functorch", "triton*", "nvidia*", "cuda*"]


def pins() -> Iterator[str]:
    text = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    project = tomllib.loads(text)["project"]
    extras = [line for extra in EXTRAS for line in project["optional-dependencies"][extra]]
    for requirement in map(Requirement, project["dependencies"] + extras):
        floors = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        if not floors:
            sys.exit(f"{requirement} needs a floor (>=) in pyproject.toml")
        if requirement.name not in REUSED:
            yield f"{requirement.name}=={floors[0]}\n"


def link_reused(folder: Path) -> None:
    """The links lie outside the venv, so that its pip never writes through them."""
    (links := folder / "reused").mkdir()
    for pattern in REUSED_FOLDERS:
        for path in Path(sysconfig.get_path("purelib")).glob(pattern):
            (links / path.name).symlink_to(path)
    (site_packages,) = folder.glob("venv/lib/python*/site-packages")
    (site_packages / "reused.pth").write_text(f"{links.resolve()}\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "requirements.txt").write_text("".join(pins()))
    link_reused(folder)
