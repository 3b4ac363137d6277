"""Which spellings of a label mean one class."""

import re
from collections.abc import Collection, Iterable

# Each pair is false and true.
TRUTHS = (("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"), ("0", "1"))


def plain_label(name: str) -> str:
    """The same for `Yes` and `yes`, for `7` and `7.0`, and for `True` and `1`."""
    plain = re.sub(r"^(-?\d+)\.0$", r"\1", name.strip().casefold())
    return {"false": "0", "true": "1"}.get(plain, plain)


def case_may_matter(spellings: Collection[str]) -> bool:
    """It does in `CO` and `Co`, in `a` and `A`, and in `mRNA` and `MRNA`."""
    if len({name.casefold() for name in spellings}) == len(spellings):
        return False  # they differ in more than case, as 1 and True do
    word = min(spellings, key=len).casefold()
    usual = {word, word.capitalize(), word.title(), *([word.upper()] if len(word) > 3 else [])}
    is_truth = plain_label(word) in ("0", "1", "no", "yes")
    return not is_truth and (len(word) < 3 or not set(spellings) <= usual)


def truths_among(words: Iterable[str]) -> tuple[str, ...]:
    """Return how a column spells false and true, if it holds nothing else."""
    found = set(words)
    if not found <= {word for pair in TRUTHS for word in pair}:
        return ()
    return next((pair for pair in TRUTHS if found & set(pair)), ())
