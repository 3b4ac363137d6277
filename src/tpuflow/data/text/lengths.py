"""The length of rows of text, which grows to what the data needs."""

from tpuflow.core.schema import TEXT
from tpuflow.data.sources.contract import Facts, Request

# The lengths that rows grow to. The attention kernel takes multiples of 128.
_LENGTHS = sorted([*(2**n for n in range(7, 21)), *(3 * 2**n for n in range(7, 19))])


def needs(name: str, tokens: int) -> Facts:
    """The fact that an input of so many tokens is there."""
    length = next((length for length in _LENGTHS if length >= tokens), _LENGTHS[-1])
    return {f"(length of {name})": {str(length): ""}}


def grown(request: Request, name: str, length: int, longest: int) -> int:
    needed = max(map(int, (request.facts or {}).get(f"(length of {name})", ())), default=0)
    return max(length, min(needed, longest)) if needed > _LENGTHS[0] else length


def length_for(request: Request) -> int:
    return grown(request, TEXT, request.data.length or request.processor.length, request.longest)
