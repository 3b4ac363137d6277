"""Counts what one device computes and sends, in XLA's text of a partitioned program."""

import math
import re
from collections import Counter

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)+)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)")
_OPERAND = re.compile(r"%([\w.-]+)(?:#(\d+))?")  # perhaps an element of a tuple
_ARRAY = re.compile(r"(pred|[a-z]+(\d+))\[([\d,]*)\]")


def count(text):
    """Return `flops`, and the bytes of each kind of collective. Loops count for every trip."""
    found = _COMPUTATION.findall(text)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def total(name):
        shapes, sums = {line[0]: line[1] for line in bodies[name]}, Counter()
        for _, shape, operation, operands, rest in bodies[name]:
            if operation in ("dot", "convolution"):
                inputs = [
                    _dimensions(shapes[n], int(i or 0)) for n, i in _OPERAND.findall(operands)
                ]
                sums["flops"] += 2 * math.prod(_dimensions(shape)) * _summed_over(*inputs, rest)
            elif operation in COLLECTIVES and not _is_alone(rest):
                sums[operation] += _bytes(shape)
            elif operation == "while":
                trips = _trips(bodies[re.search(r"condition=%([\w.-]+)", rest)[1]])
                each = total(re.search(r"body=%([\w.-]+)", rest)[1])
                assert trips or not each.keys() & {*COLLECTIVES}, "they cannot be counted"
                sums += Counter({key: trips * value for key, value in each.items()})
            elif operation in ("call", "conditional"):
                for callee in set(re.findall(r"%([\w.-]+)", rest)) & set(bodies):
                    sums += total(callee)
        return sums

    return total(next(name for is_entry, name, _ in found if is_entry))


def _dimensions(shape, element=0):
    return [int(size) for size in _ARRAY.findall(shape)[element][2].split(",") if size]


def _bytes(shape):
    arrays = _ARRAY.finditer(shape)
    return sum(math.prod(_dimensions(found[0])) * int(found[2] or 8) // 8 for found in arrays)


def _is_alone(attributes):
    """Whether a collective's groups are of one device, in any of XLA's three spellings."""
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        return all(f"{axis}=1," in f"{mesh[1]}," for axis in mesh[2].split(","))
    return bool(re.search(r"replica_groups=(\[\d+,1\]|\{\{\d+\})", attributes))


def _summed_over(left, right, attributes):
    """The number of terms in each element of a matmul's or a convolution's result."""
    if labels := re.search(r"dim_labels=\w+_(\w+)->", attributes):
        return math.prod(right) // right[labels[1].index("o")]
    listed = re.search(r"lhs_contracting_dims=\{([\d,]*)\}", attributes)[1]
    return math.prod(left[int(axis)] for axis in listed.split(",") if axis)


def _trips(condition):
    """JAX counts a loop up from 0, so its bound is the one whole number in its condition.

    One that follows the data, as attention over a KV cache does, is left out.
    """
    [bound] = [it[3] for it in condition if it[2] == "constant" and it[1] == "s32[]"] or [0]
    return int(bound)
