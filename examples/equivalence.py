"""Asks math-verify whether two LaTeX expressions are equal, from any thread.

It runs in a child process, started at the first call. Its timeouts are signals, which only a main
thread can use, and without them an answer such as `9^{9^{9^9}}` would hang the training.
"""

import json
import math
import os
import subprocess
import sys
import threading
from functools import cache
from typing import Any

_lock = threading.Lock()


def are_equivalent(answer: str, given: str) -> bool:
    """False also if a step of the comparison takes over 5 s."""
    with _lock:
        child = _child(os.getpid())
        assert child.stdin and child.stdout
        print(json.dumps([answer, given]), file=child.stdin, flush=True)
        if not (reply := child.stdout.readline()):
            _child.cache_clear()
            raise RuntimeError(f"math-verify exited with status {child.wait()} on {given!r:.100}")
    return bool(json.loads(reply))


@cache
def _child(parent: int) -> subprocess.Popen[str]:
    """It exits when its input closes. In a session of its own, it does not see Ctrl-C."""
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    boxed = [LatexExtractionConfig(boxed_match_priority=0)]
    for line in sys.stdin:
        answer, given = (parse(rf"\boxed{{{latex}}}", boxed) for latex in json.loads(line))
        # Decimals are rounded to six places. A small answer needs more, or it would equal 0.
        places = 6 + _leading_zeros(answer)
        print(json.dumps(bool(verify(answer, given, float_rounding=places))), flush=True)


def _leading_zeros(parsed: list[Any]) -> int:
    try:
        size = abs(complex(parsed[0]))
    except (IndexError, TypeError, ValueError, ArithmeticError):  # It is not a plain number.
        return 0
    return int(-math.log10(size)) if 0 < size < 1 else 0


if __name__ == "__main__":
    _serve()
