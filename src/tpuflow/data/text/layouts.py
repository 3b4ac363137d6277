"""The row that each form of text has."""

from tpuflow.core.schema import PLACES, TARGET, TEXT, Column, Schema
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.models import catalogue

DEFAULT_TARGET_LENGTH, MAX_TARGET_LENGTH = 128, 2048
# The lengths that rows grow to. The attention kernel takes multiples of 128.
_LENGTHS = sorted([*(2**n for n in range(7, 21)), *(3 * 2**n for n in range(7, 19))])


def needs(name: str, tokens: int) -> Facts:
    """The fact that an input of so many tokens is there."""
    length = next((length for length in _LENGTHS if length >= tokens), _LENGTHS[-1])
    return {f"(length of {name})": {str(length): ""}}


def _grown(request: Request, name: str, length: int, longest: int) -> int:
    needed = max(map(int, (request.facts or {}).get(f"(length of {name})", ())), default=0)
    return max(length, min(needed, longest)) if needed > _LENGTHS[0] else length


def row_for(request: Request) -> Schema:
    tokenizer, form = Tokenizer(request.layout, request.tokenizer), request.form
    length = _grown(request, TEXT, request.data.length or form.length, request.longest)
    if form == catalogue.DOCUMENTS:
        return Schema(inputs={TEXT: tokenizer.column("tokens", 3, length)})
    if form == catalogue.PASSAGES:
        return Schema(inputs={TEXT: tokenizer.maskable_column(length)})
    if form == catalogue.PAIRS:
        usual = min(request.data.length or form.length, DEFAULT_TARGET_LENGTH)
        written = request.data.target_length or _grown(request, TARGET, usual, MAX_TARGET_LENGTH)
        lengths = {TEXT: length, TARGET: written}
        return Schema(
            inputs={n: tokenizer.column("sequences", 2, size) for n, size in lengths.items()}
        )
    places = (
        {PLACES: Column(kind="places", shape=(length, 3))} if form == catalogue.STRUCTURES else {}
    )
    return Schema(inputs={TEXT: tokenizer.column("sentence", 2, length), **places})
