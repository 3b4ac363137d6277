"""What one device computes and sends, against what FSDP in bfloat16 needs.

A matmul's weight takes a pass forward, one for its own gradient and one for its input's, and a
fourth if it is recomputed. It is gathered for the forward and the backward pass, and its gradient
is summed once. Embeddings stay in float32. Biases and norms are within the tolerances.
"""

import functools
from typing import NamedTuple

import pytest

from support import hlo, programs
from support.families import family
from support.runs import prepared_run
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core.molecules import ATOM_FIELDS, BOND_KINDS, MAX_BONDS

pytestmark = pytest.mark.full
DEVICES, ROWS = 8, 256  # on each
WIDTH, DEPTH, HIDDEN, LENGTH = 128, 3, 384, 32
TOKENS, BF16, F32 = ROWS * LENGTH, 2, 4
STACK = f"width: {WIDTH}, depth: {DEPTH}, heads: 4, hidden: {HIDDEN}"


class Work(NamedTuple):
    """Multiply-adds and bytes of a forward pass, and those that training adds."""

    forward: float = 0
    backward: float = 0
    sent_forward: float = 0
    sent_backward: float = 0


def matmul(weights, uses, *, redone=False, of_input=True, regathered=True):
    passes, moves = 1 + of_input + redone, 1 + regathered
    return Work(weights * uses, passes * weights * uses, BF16 * weights, BF16 * moves * weights)


def layers(projections, wide):
    """Nothing in a layer's backward pass needs what its last matmul gives."""
    last = DEPTH * WIDTH * HIDDEN
    others = DEPTH * WIDTH * (projections * WIDTH + wide * HIDDEN)
    return [matmul(others, TOKENS, redone=True), matmul(last, TOKENS)]


def small_embedding(vocabulary, lookups=1):
    """A table that is smaller than a device's activations travels in their place."""
    return Work(0, 0, F32 * vocabulary * WIDTH, lookups * F32 * vocabulary * WIDTH)


def decoder(vocabulary, is_fused):
    """With half as many heads of keys and values. The stand-in for attention has no matmul."""
    head = matmul(vocabulary * WIDTH, TOKENS, redone=not is_fused, regathered=not is_fused)
    vectors = F32 * TOKENS * WIDTH
    return [*layers(3, 2), head, Work(0, 0, vectors + 4 * DEVICES * TOKENS, vectors)]


def bert():
    masked = ROWS * -(-LENGTH // 7)
    choosing = Work(masked * LENGTH * WIDTH, masked * LENGTH * WIDTH)
    head = matmul(WIDTH**2, TOKENS, regathered=False), matmul(1024 * WIDTH, masked)
    return [*layers(4, 1), choosing, *head, small_embedding(1024)]


def t5():
    """Its three kinds of attention are plain matmuls, two each, and are recomputed."""
    attention = 3 * 2 * DEPTH * TOKENS * LENGTH * WIDTH
    ends = matmul(1024 * WIDTH, TOKENS), small_embedding(1024, lookups=2)
    return [*layers(4, 1), *layers(8, 1), Work(attention, 3 * attention), *ends]


def dlrm(items):
    """Three tables and four numbers. Ids and vectors travel, and nothing grows with a table."""
    width, hidden, batch, best = 32, 256, DEVICES * ROWS, 10
    top = matmul((4 * width + 6 + hidden) * hidden, ROWS, redone=True)
    bottom = matmul(4 * hidden, ROWS, of_input=False, regathered=False)
    rest = matmul(hidden * (width + 1), ROWS, regathered=False)
    pairs, negatives = ROWS * 4 * 4 * width, ROWS * 256 * width
    # Every device sees all ids, and in training the gradients of all vectors.
    tables = Work(0, 0, 3 * (4 * batch + F32 * ROWS * width), 3 * (4 + F32 * width) * batch)
    both = [top, bottom, rest, tables, Work(pairs, 2 * pairs + 3 * negatives)]
    # To rank, each scores all users against its share of the items, and all compare their best.
    ranking = Work(batch * items / DEVICES * width, 0, batch * (F32 * width + 4 * best))
    return both, [*both, ranking, Work(0, 0, batch * DEVICES * best * (4 + F32))]


def gnn():
    atoms, kinds = ROWS * LENGTH, len(BOND_KINDS)
    messages = DEPTH * atoms * kinds * LENGTH * WIDTH  # the bonds have no gradient
    return [
        matmul(sum(ATOM_FIELDS.values()) * WIDTH, atoms, of_input=False, regathered=False),
        Work(atoms * MAX_BONDS * kinds * LENGTH),
        Work(messages, 2 * messages),
        matmul(DEPTH * (1 + kinds) * WIDTH**2, atoms, redone=True),
        matmul(DEPTH * WIDTH**2, atoms),
        matmul(2 * WIDTH**2, ROWS, regathered=False),
    ]


_DECODER = f"{STACK}, kv_heads: 2, tied: false"
_DLRM = "width: 32, hidden: 256, depth: 2, rows: {userid: 3000000, movieid: 50000}"
# The family, its options, and its work.
CASES = {
    "decoder": ("decoder", f"{_DECODER}, vocabulary: 16384", decoder(16_384, is_fused=True)),
    "decoder, in pieces": ("decoder", f"{_DECODER}, vocabulary: 131072", decoder(131_072, False)),
    "bert": ("bert masked", f"{STACK}, vocabulary: 1024", bert()),
    "t5": ("t5", f"{STACK}, vocabulary: 1024", t5()),
    "dlrm": ("dlrm", _DLRM, dlrm(192)[0]),
    "gnn": ("gnn", f"width: {WIDTH}, depth: {DEPTH}", gnn()),
}


@pytest.fixture(scope="module")
def sketched(tmp_path_factory):
    @functools.cache
    def of(case):
        name, options, _ = CASES[case]
        source, changes = family(name, folder := tmp_path_factory.mktemp("theory"))
        changes += (f"accelerator=v5e-{DEVICES}", f"train.batch_size={DEVICES * ROWS}")
        changes += ("train.remat=full", f"model.options={{{options}}}")
        changes += () if name == "dlrm" else (f"data.length={LENGTH}",)
        run, dataset = prepared_run(source, folder / "storage", *changes)
        return run.settings, spec_of(run, dataset.preprocessing)

    return of


@pytest.mark.parametrize("program", ["train", "evaluate"])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.long] * ("," in case)) for case in CASES]
)
def test_it_computes_and_sends_what_theory_needs(case, program, sketched):
    parts = dlrm(192)[1] if (case, program) == ("dlrm", "evaluate") else CASES[case][2]
    needed, trains = Work(*map(sum, zip(*parts, strict=True))), program == "train"
    counts = programs.counted(program, *sketched(case))
    sent = sum(counts[kind] for kind in hlo.COLLECTIVES)
    assert counts["flops"] == pytest.approx(2 * (needed.forward + trains * needed.backward), 0.005)
    assert sent == pytest.approx(needed.sent_forward + trains * needed.sent_backward, 0.03), counts
