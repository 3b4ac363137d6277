import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask_info as info

from support import programs
from support.kernels import by_hand, interpreted, packed_rows, with_gradients
from tpuflow.parallel import attention, splash_masks
from tpuflow.parallel.compiler_options import options_for
from tpuflow.parallel.kernels import kernels_for
from tpuflow.parallel.sharding import make_mesh
from tpuflow.parallel.tuning import TUNING, VMEM_OPTION, Tuning

pytestmark = pytest.mark.full
ONE = {"data": 1, "fsdp": 1, "tensor": 1}
SPLASHING = ("v4", "v5e", "v5p", "v6e", "tpu7x")


def assert_close(found, expected, tolerance=2e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance)


@pytest.mark.parametrize(
    ("tuning", "length", "window", "causal", "cores", "kernels"),
    [
        pytest.param(TUNING["v5p"], 600, None, True, 2, 3, id="two cores"),
        pytest.param(TUNING["v6e"], 1100, None, True, 1, 2, id="fused"),
        pytest.param(TUNING["v6e"], 520, None, False, 1, 2, id="both ways"),
        pytest.param(Tuning(block=128), 380, 50, True, 1, 3, id="a window"),
        pytest.param(
            Tuning(block=1024, vmem_kib=11 * 1024, fused_from=0),
            2300,
            2100,
            True,
            1,
            2,
            id="keys in halves",
            marks=pytest.mark.long,
        ),
    ],
)
def test_splash_is_right_on_an_interpreted_tpu(tuning, length, window, causal, cores, kernels):
    arrays, segments = packed_rows(1, length, heads=2, kv_heads=1)
    given = arrays, segments, window, causal
    with interpreted(cores) as raced:
        found = with_gradients(functools.partial(attention.splash, tuning=tuning), *given)
    assert_close(found, with_gradients(attention.plain, *given))
    assert_close(found, by_hand(*given))
    # In that version both cores write the forward kernel's scratch to one output, which none reads.
    is_known = cores == 2 and jax.__version__ == "0.10.2"
    assert raced == [is_known] + [False] * (kernels - 1)


def test_the_interpreter_finds_a_planted_race_and_a_block_out_of_bounds():
    def copy(source, target):
        def kernel(x, out):
            out[...] = x[...]

        x = jnp.ones((16, 128))
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(2,),
            in_specs=[pl.BlockSpec((8, 128), lambda i: (source(i), 0))],
            out_specs=pl.BlockSpec((8, 128), lambda i: (target(i), 0)),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        )(x).block_until_ready()

    with interpreted(cores=2) as raced:
        copy(lambda i: i, lambda i: i)
        copy(lambda i: i, lambda i: 0)
    assert raced == [False, True]
    with pytest.raises(Exception, match=r"Out-of-bounds"), interpreted():
        copy(lambda i: i + 1, lambda i: i)


@pytest.mark.parametrize(
    ("sizes", "length"), [((2, 1, 2), 200), ((1, 2, 4), 128), ((1, 1, 8), 128)], ids=str
)
def test_splash_is_right_where_rows_and_heads_are_split(sizes, length):
    mesh = make_mesh(dict(zip(ONE, sizes, strict=True)), jax.devices()[: math.prod(sizes)])
    given = *packed_rows(2, length), None, True
    with pltpu.force_tpu_interpret_mode(True):  # the plain one, which needs no thread a device
        found = with_gradients(attention.on_mesh(attention.splash, mesh), *given)
    assert_close(found, by_hand(*given))


@pytest.mark.parametrize(("window", "causal"), [(None, True), (150, True), (None, False)])
def test_attention_in_chunks_is_right(window, causal):
    given = *packed_rows(2, 300), window, causal
    assert_close(with_gradients(attention.chunked, *given), by_hand(*given))


def equations(chip, length, size=128, dtype=jnp.bfloat16, window=None):
    """Those of attention and its gradient, as the chip computes it, and the chip's mesh."""
    mesh = programs.abstract_mesh(chip, ONE)
    attend, segments = kernels_for(mesh).attend, np.ones((1, length), "i4")
    query, key = (jax.ShapeDtypeStruct((1, length, heads, size), dtype) for heads in (8, 2))
    gradient = jax.grad(lambda *qkv: attend(*qkv, segments, window).sum(), (0, 1, 2))
    with jax.sharding.use_abstract_mesh(mesh):
        return list(programs.equations(jax.make_jaxpr(gradient)(query, key, key))), mesh


def tiled_bytes(like):
    """The last two dimensions are stored in tiles of 8 x 128."""
    *others, height, width = (1, 1, *like.shape)
    return math.prod(others) * (height + -height % 8) * (width + -width % 128) * like.dtype.itemsize


@pytest.mark.parametrize(
    ("chip", "flags"),
    [*((chip, "") for chip in SPLASHING), ("v6e", f"--{VMEM_OPTION}=20000")],
)
def test_every_kernel_keeps_to_its_chips_vmem(chip, flags, monkeypatch):
    """Mosaic alone knows how many blocks of scores are alive at once. This allows for three."""
    monkeypatch.setenv("LIBTPU_INIT_ARGS", flags)
    for shape in ((8192, 128, jnp.bfloat16), (32_768, 256, jnp.float32)):
        found, mesh = equations(chip, *shape)
        limit = 1024 * int(options_for(mesh).get(VMEM_OPTION, 20_000 if flags else 16_384))
        with jax.sharding.use_abstract_mesh(mesh):
            assert limit <= pltpu.get_tpu_info().vmem_capacity_bytes
        calls = [it.params for it in found if it.primitive.name == "pallas_call"]
        assert len(calls) >= 2
        for call in calls:
            grid, references = call["grid_mapping"], [it.aval for it in call["jaxpr"].invars]
            blocks = 2 * sum(map(tiled_bytes, references[grid.slice_block_ops]))
            scratch = sum(map(tiled_bytes, references[grid.slice_scratch_ops]))
            values = (v.aval for it in programs.equations(call["jaxpr"]) for v in it.outvars)
            assert blocks + scratch + 3 * max(map(tiled_bytes, values)) <= limit


@pytest.mark.parametrize(
    ("chip", "length", "block", "padded", "kernels"),
    [
        ("v5e", 2048, 512, 2048, 3),  # these five as published
        ("v5e", 8192, 2048, 8192, 2),
        ("v5p", 8192, 512, 8192, 3),
        ("v6e", 8192, 2048, 8192, 2),
        ("tpu7x", 8192, 2048, 8192, 2),
        ("v4", 1100, 384, 1152, 3),
        ("v4", 8200, 512, 8704, 3),
        ("v6e", 8200, 1792, 8960, 2),
        ("v6e", 131_072, 2048, 131_072, 3),  # fused, it would hold 64 gradients of the queries
    ],
)
def test_rows_are_padded_to_large_blocks(chip, length, block, padded, kernels):
    calls = [it for it in equations(chip, length)[0] if it.primitive.name == "pallas_call"]
    assert len(calls) == kernels
    for call in calls:
        queries = call.params["grid_mapping"].block_mappings[0]
        assert (queries.block_aval.shape[-2], queries.array_aval.shape[-2]) == (block, padded)


def test_no_length_gets_small_blocks_or_blocks_that_mosaic_refuses():
    for chip, length in itertools.product(SPLASHING, range(1, 40_000, 37)):
        count, size, compute, _ = TUNING[chip].blocks(length, None, 128, 2)
        assert (count - 1) * size < length <= count * size
        assert size % compute == compute % 128 == 0 and (count == 1 or compute >= 384)


@pytest.mark.parametrize("chip", ["v2", "v3"])
def test_old_chips_get_no_splash_and_never_hold_all_scores(chip):
    found = equations(chip, 4096)[0]
    assert not any(it.primitive.name == "pallas_call" for it in found)
    assert max(v.aval.size for it in found for v in it.outvars) < 4096 * 4096 * 8 / 4


@pytest.mark.parametrize(
    "window", [None, 1, 2, 128, 129, 130, 256, 257, 258, 384, 700, 2000, "all"]
)
def test_blocks_are_skipped_as_by_jaxs_own_masks(window):
    square = 1024, 1024
    if window == "all":
        ours, theirs = splash_masks.mask_for(1024, None, False), splash.FullMask(square)
    else:
        ours = splash_masks.mask_for(1024, window, True)
        theirs = splash.LocalMask(square, (window and window - 1, 0), 0)
    for process, blocks in itertools.product(
        (info.process_mask, info.process_mask_dkv), ((128, 128), (256, 128))
    ):
        info._process_mask.cache_clear()
        found = process(splash.MultiHeadMask([ours]), blocks)[0]
        info._process_mask.cache_clear()
        jax.tree.map(
            np.testing.assert_array_equal, found, process(splash.MultiHeadMask([theirs]), blocks)[0]
        )
