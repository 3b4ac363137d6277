"""The decoder's cost model. The factors are fitted to the TPU compiler's figures for 51 cases."""

import math
from typing import TYPE_CHECKING

from tpuflow.models.cost import CostModel, Matmul, Values
from tpuflow.models.layers.logits import MAX_PIECE
from tpuflow.models.runtime import KEPT, OFFLOAD
from tpuflow.parallel.attention import SAVED_NAME
from tpuflow.parallel.tuning import LANE, TUNING

if TYPE_CHECKING:
    from tpuflow.models.decoder.config import DecoderConfig

# Copies that are alive in one layer's backward pass: of the stream, the MLP and the queries.
LIVE_STREAM, LIVE_HIDDEN, LIVE_QUERIES = 5, 3.2, 3.9
LIVE_LOGITS = 3
# With no rematerialisation, each layer keeps this many beyond its projections.
MORE_STREAM, MORE_HIDDEN = 2.6, 6.9
GATHERED_LAYER, GATHERED_TABLE = 0.6, 0.35
POLICIES = ("none", *reversed(KEPT), OFFLOAD)
STAGED_LAYERS = 2  # whose offloaded values are on the device: one in use, and one on its way
_NAMES = KEPT | {OFFLOAD: KEPT["qkv"]}


def cost_model_of(config: "DecoderConfig", length: int) -> CostModel:
    assert config.head_size and config.hidden and config.vocabulary
    width, hidden, matrices = config.width, config.hidden, config.block.matrices()
    queries = config.heads * LANE * math.ceil(config.head_size / LANE)
    saved = {SAVED_NAME: Values(split=queries + 2 * config.heads)} | {
        name: Values(m.shape[0]) if m.axes[0] == "embed" else Values(split=m.shape[0])
        for name, m in matrices.items()
    }
    kept, working, partial_sums = {}, {}, _fused_blocks(config, length) * queries
    for policy in POLICIES:
        names = _NAMES.get(policy, KEPT["projections"])
        whole, split = (
            width + sum(saved[n].whole for n in names),
            sum(saved[n].split for n in names),
        )
        if policy == "none":
            whole, split = whole + MORE_STREAM * width, split + MORE_HIDDEN * hidden
        kept[policy] = Values(length * config.depth * whole, length * config.depth * split)
        in_layer = LIVE_QUERIES * queries + max(
            partial_sums, LIVE_HIDDEN * hidden * ("up" not in names)
        )
        in_head = LIVE_LOGITS * min(config.vocabulary, MAX_PIECE)
        working[policy] = Values(length * LIVE_STREAM * width, length * max(in_layer, in_head))
    offloaded = kept[OFFLOAD]
    kept[OFFLOAD] = Values(*(min(1, STAGED_LAYERS / config.depth) * it for it in offloaded))
    layer = sum(math.prod(matrix.shape) for matrix in matrices.values())
    table = 0 if config.lora else config.vocabulary * width
    head = Matmul(length, width, config.vocabulary, backward=1 if config.lora_rank else 2)
    if config.vocabulary > MAX_PIECE and not config.lora_rank:
        head = head._replace(redone=POLICIES)
    return CostModel(
        matmuls=(*_matmuls(config, length), head),
        kept=kept,
        working=working,
        gathered=GATHERED_LAYER * layer + GATHERED_TABLE * table,
        exchanged=2 * config.depth * length * width,
        tensor_ways=tuple(w for w in (1, 2, 4, 8, 16) if config.heads % w == hidden % w == 0),
        offloaded=offloaded,
        head=head if head.redone else None,
    )


def _fused_blocks(config: "DecoderConfig", length: int) -> int:
    """The most copies of the queries' gradient that splash attention makes on any chip."""
    assert config.head_size
    each = (
        it.blocks(length, config.window, config.head_size, 2) for it in TUNING.values() if it.block
    )
    return max(blocks.number * blocks.is_fused for blocks in each)


def _matmuls(config: "DecoderConfig", length: int) -> tuple[Matmul, ...]:
    assert config.head_size
    depth, rank, matmuls = config.depth, config.lora_rank, []
    backward = 1 if rank else 2  # a frozen weight has no gradient of its own

    def redone(name: str) -> tuple[str, ...]:
        # Nothing in a layer's backward pass needs what `down` gives.
        return tuple(policy for policy, kept in _NAMES.items() if name not in (*kept, "down"))

    for name, ((outputs, inputs), *_) in config.block.matrices().items():
        base = Matmul(length, inputs, outputs, depth, backward=backward, redone=redone(name))
        matmuls.append(base)
        if config.lora and config.lora.adapts(name):
            matmuls += [
                base._replace(width=rank, backward=2),
                base._replace(depth=rank, backward=2),
            ]
    reach = min(length, config.window or length)
    seen = 1 - reach / length / 2  # of the places within reach, since the mask is causal
    scores = Matmul(length, config.head_size, reach, depth * config.heads * seen, False)
    scores = scores._replace(redone=redone(SAVED_NAME), is_fused=True)
    return (*matmuls, scores, scores._replace(depth=reach, width=config.head_size))
