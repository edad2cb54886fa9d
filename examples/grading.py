"""Finds a completion's final answer, and compares it with the right one.

Two plain numbers are compared here, and anything else by math-verify. Its own search of prose is
not used: that passes over `-$5` and `(5)`, and takes any number after the word "answer".
"""

import math
import re
import unicodedata
from decimal import Decimal

from examples.equivalence import are_equivalent


def _braces(depth: int) -> str:
    return r"\{(?:[^{}]" + (f"|{_braces(depth - 1)}" if depth else "") + r")*+\}"


def _spelled_out(match: re.Match[str]) -> str:
    text = unicodedata.normalize("NFKC", match[0]).replace("\N{MINUS SIGN}", "-")
    top, slash, bottom = text.partition("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}" if slash else f"^{{{text}}}"


NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_SCIENTIFIC = rf"{NUMBER}(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_SIGN = r"(?<![0-9A-Za-z_)])-"
_BRACES = _braces(6)
_SYMBOL = rf"\\(?:[dt]?frac|sqrt|binom)(?:\[\d\])?(?:{_BRACES})+|\\pi\b"
_TERM = rf"(?:{_SCIENTIFIC}|{_SYMBOL})"
_JOINT = r"(?: ?[/^] ?| ?(?:\\times|\\cdot|[*x\N{MULTIPLICATION SIGN}]) ?(?=10\^))"
# The question may ask for the number with or without its scale, so both readings count.
_POWERS_OF_TEN = {"%": -2, "thousand": 3, "million": 6, "billion": 9}
_SCALE = r" ?\\?%|\s+(?:thousand|million|billion)\b"

_BOXED = re.compile(rf"\\(?:boxed|fbox)\s*({_BRACES})")
# Maths between delimiters, or a number, fraction, power or root in prose.
_MATHS = re.compile(
    r"\$\$(.{1,500}?)\$\$|\\\[(.{1,500}?)\\\]|\\\((.{1,500}?)\\\)"
    r"|(?<!\d)\$(?!\s)([^$\n]{1,500})(?<![\s-])\$(?!-?\d)"
    r"|[A-Za-z]\^(?:\d|\{-?\d\})"  # The exponent of a unit, as in m^2, is no answer.
    rf"|((?:{_SIGN})?{NUMBER}(?:{_SCALE}))"
    rf"|((?:{_SIGN})?{_TERM}(?:{_JOINT}(?:-?{_TERM}|{_BRACES})|{_SYMBOL})*(?:\\?%)?)",
    re.DOTALL,
)
_WITH_UNIT = re.compile(
    rf"\s*\$?([-+]?{_SCIENTIFIC})({_SCALE})?"
    rf"(?:[\s.]|\\[ ,\\]|(?<=\s)[A-Za-z]{{3,}}|\\end{_BRACES})*+"
)
_RESPELLINGS = [
    (r"[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\\\$|[€£¥₹]", ""),
    (rf"{_SIGN}\$(?=[\d.])", "$-"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"√(\d+)", r"\\sqrt{\1}"),
    ("π", r"\\pi "),
    # Otherwise `x <= 5` would pass for an equation whose result is 5.
    ("<=", r"\\le "),
    (">=", r"\\ge "),
    (r"(?<=[\sA-Za-z])!=", r"\\ne "),
]


def is_correct(completion: str, answer: Decimal | str) -> bool:
    """`answer` is a number, or LaTeX."""
    if (given := final_answer(completion)) is None:
        return False
    if isinstance(answer, str):
        return are_equivalent(_for_parser(_respelled(answer)), _for_parser(given))
    result = re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r" \1", given.rpartition("=")[2])
    if plain := _WITH_UNIT.fullmatch(result):
        number = Decimal(plain[1].replace(",", ""))
        power = _POWERS_OF_TEN[plain[2].strip().lstrip("\\")] if plain[2] else 0
        return _same(number, answer) or _same(number.scaleb(power), answer)
    return are_equivalent(f"{answer:f}", _for_parser(given))


def final_answer(completion: str) -> str | None:
    """The last box, or else the last piece of maths, preferring one with a digit."""
    text = _respelled(completion)
    if boxed := last_box(text):
        return boxed
    pieces = [match[match.lastindex] for match in _MATHS.finditer(text) if match.lastindex]
    pieces = [piece for piece in pieces if re.search(r"\d", piece)] or pieces
    return pieces[-1] if pieces else None


def last_box(text: str) -> str | None:
    contents = (box[1:-1].strip() for box in reversed(_BOXED.findall(text)))
    return next(filter(None, contents), None)


def _respelled(text: str) -> str:
    """One spelling for signs, thousands and symbols, and no currency but the ambiguous `$`."""
    text = re.sub("[¼-¾⅐-⅞]|[⁻⁰¹²³⁴-⁹]+", _spelled_out, text)
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def _for_parser(latex: str) -> str:
    """math-verify would read `1e3` and `1 000` as products, and cannot read `10^-3`."""
    latex = re.sub(r"(?<=\d)[eE]\+?(-?\d+)", r"\\times 10^{\1}", latex)
    latex = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", "", latex)
    return re.sub(r"\^(-\d+)", r"^{\1}", latex).strip().removesuffix(".")


def _same(number: Decimal, answer: Decimal) -> bool:
    # A fraction of 15 digits or more was printed from a float, as in 0.10000000149011612.
    if len(answer.as_tuple().digits) >= 15 and answer != answer.to_integral_value():
        return math.isclose(number, answer, rel_tol=2e-7)
    return number == answer
