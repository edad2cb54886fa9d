"""Maths problems from the hub or a file, and their reward.

`python -m examples.problems DATA` prints each answer and prompt as they are read.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import product
from typing import Any

from examples.grading import NUMBER, is_correct, last_box
from examples.tables import Row, read_rows

QUESTIONS = "question", "prompt", "problem"
ANSWERS = "answer", "reward_model.ground_truth", "ground_truth", "solution"
DATA_HELP = "a hub data set's NAME[:CONFIG], or a JSON, JSONL, CSV or Parquet file"


@dataclass(frozen=True)
class Problem:
    question: str
    answer: Decimal | str
    """A number, or else LaTeX."""
    messages: list[dict[str, Any]] | None = field(default=None, hash=False)
    """The whole prompt, if the data gives it as a chat. `question` is its last message."""

    def reward(self, completion: str) -> float:
        """1 if the completion's final answer is right."""
        return float(is_correct(completion, self.answer))


def read_problems(
    source: str, columns: Iterable[str] | None = None, split: str = "train"
) -> list[Problem]:
    """`source` is a file, or a data set's NAME or NAME:CONFIG. `columns` names the question and
    the answer; by default they are the first of QUESTIONS and of ANSWERS that the data has.
    """
    choices = list(product(QUESTIONS, ANSWERS))
    if columns is not None:
        question, answer, *_ = columns
        choices = [(question, answer)]
    try:
        rows = list(read_rows(source, choices, split))
        answers = [_text(row.answer, row.where, "answer") for row in rows]
        # `1,250` or `2,5` has one meaning in LaTeX, and others elsewhere.
        is_latex = any(re.search(r"\\[A-Za-z$%]|\^|^\$.*\$$", _final(text)) for text in answers)
        problems = [
            _problem(row, _answer(text, row.where, is_latex))
            for row, text in zip(rows, answers, strict=True)
        ]
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: save it as UTF-8") from error
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    if not problems:
        raise ValueError(f"{source} holds no problems")
    return problems


def _text(value: Any, where: str, name: str) -> str:
    is_missing = isinstance(value, float) and not math.isfinite(value)
    if is_missing or not isinstance(value, str | int | float | Decimal) or not str(value).strip():
        raise ValueError(f"{where} has no text or number as its {name}: {value!r:.60}")
    return str(value).strip().replace("\r\n", "\n")


def _problem(row: Row, answer: Decimal | str) -> Problem:
    if isinstance(row.question, list):
        messages = [_message(message, row.where) for message in row.question]
        if not messages or messages[-1]["role"] != "user":
            roles = [message["role"] for message in messages]
            raise ValueError(f"{row.where}: a chat must end with the role 'user', but has {roles}")
        question = _text(messages[-1].get("content"), row.where, "last message")
        return Problem(question, answer, messages)
    question = _text(row.question, row.where, "question")
    if question.casefold().rstrip(":") in ("total", "grand total", "sum"):
        raise ValueError(f"{row.where} is a row of totals, not a problem: remove it")
    return Problem(question, answer)


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{where}: a chat message needs a role and content: {message!r:.60}")
    # Parquet gives every message the fields of all the others, as None.
    fields = {name: value for name, value in message.items() if value is not None}
    content = fields.get("content", "" if "tool_calls" in fields else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        fields["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise ValueError(f"{where}: a message's content must be text, not {content!r:.60}")
    return fields


def _final(solution: str) -> str:
    """GSM8K ends a worked solution with `#### 1,080`. A Markdown heading is no such end."""
    end = solution.rpartition("####")[2].strip().replace("\N{MINUS SIGN}", "-")
    return end if _is_number(end.replace(",", "")) or not last_box(solution) else solution


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))


def _answer(solution: str, where: str, is_latex: bool) -> Decimal | str:
    answer = _final(solution)
    answer = last_box(answer) or re.sub(r"^\$+([^$]+)\$+$|^\\\((.+)\\\)$", r"\1\2", answer).strip()
    if (is_latex or "####" in solution) and re.fullmatch(f"-?{NUMBER}", answer):
        answer = answer.replace(",", "")
    if _is_number(answer):
        return Decimal(answer)
    is_prose = re.search(r"(\b[A-Za-z]{2,} ){3}", re.sub(r"\\\w+(\{[^{}]*\})?", "", answer))
    is_missing = answer.casefold() in ("", "-", "nan", "null", "n/a") or answer.startswith("#")
    if re.fullmatch(r"-?\d+/[1-9]\d*", answer) or (is_latex and not is_prose and not is_missing):
        return answer
    raise ValueError(
        f"{where}: write the answer {answer[-40:]!r} as a number like -1234.5, "
        "or as LaTeX between $ signs"
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", default="train", help="of a hub data set")
    parser.add_argument(
        "--columns",
        nargs=2,
        metavar=("QUESTION", "ANSWER"),
        help=f"if not the first of {', '.join(QUESTIONS)}, and of {', '.join(ANSWERS)}",
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.problems", description=__doc__)
    parser.add_argument("data", help=DATA_HELP)
    add_data_arguments(parser)
    args = parser.parse_args(argv)
    try:
        for problem in read_problems(args.data, args.columns, args.split):
            answer = problem.answer
            shown = f"{answer.normalize():f}" if isinstance(answer, Decimal) else answer
            print(f"{shown}\t{problem.messages or problem.question!a}")
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
