"""Works out the cost of a model that has no cost model, from the matmuls in its forward pass."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tpuflow.engine.network import Network
from tpuflow.models.contracts import VECTORS
from tpuflow.models.cost import CostModel, Matmul, Values
from tpuflow.parallel import sharding

ROWS = 1009  # a prime, by which the arrays that grow with the batch can be told
# Copies of each matmul's result, which stand for the activations around it too.
KEPT_COPIES, WORKING_COPIES = 1.2, 3.5
_RECOMPUTING = ("checkpoint", "remat", "remat2")


def traced_cost_model(network: Network) -> CostModel:
    """`network` must rematerialise fully, so that the trace shows what it can recompute."""

    task, key = network.task, jax.random.key(0)

    def loss(weights: Any, batch: Any) -> Any:
        return task.losses(task.outputs(network.bind(weights, key), batch), batch)

    batch = network.batch_shapes(ROWS, sharding.batch_sharding(network.mesh))
    batch = jax.eval_shape(lambda rows: task.for_training(rows, key), batch)
    batch = jax.eval_shape(network.with_vectors, network.shapes, batch)
    matmuls, blocks, recomputed, carried = list[Matmul](), list[float](), 0.0, 0.0
    largest_result = 0.0
    for equation, times in _unscanned(jax.make_jaxpr(loss)(network.shapes, batch).eqns, 1):
        inner = list(_matmuls(equation, times))
        largest_result = max([largest_result, *(_stored(matmul) / times for matmul in inner)])
        if equation.primitive.name in _RECOMPUTING:
            inner = [matmul._replace(redone=("full",)) for matmul in inner]
            blocks.append(sum(map(_stored, inner)) / times)
            recomputed += times * blocks[-1]
            carried += times * sum(math.prod(s) / ROWS for s in _shapes(equation) if _has_rows(s))
        matmuls += inner
    stored = KEPT_COPIES * sum(map(_stored, matmuls))
    working = Values(WORKING_COPIES * largest_result)
    kept, busy = {"none": Values(stored)}, {"none": working}
    if blocks:
        kept["full"] = Values(stored - KEPT_COPIES * recomputed + carried)
        busy["full"] = Values(working.whole + KEPT_COPIES * max(blocks))
    dense = [shape.size for name, shape in network.shapes.items() if name not in network.tables]
    looked_up = sum(vectors.size for vectors in batch.get(VECTORS, ())) / ROWS
    return CostModel(
        _merged(matmuls), kept, busy, 2 * max(dense, default=0), looked_up=looked_up, is_rough=True
    )


def _unscanned(equations: Any, times: int) -> Iterator[tuple[Any, int]]:
    """Yield the equations, also those within a loop over layers, with how often each runs."""
    for equation in equations:
        if equation.primitive.name == "scan":
            [body] = jaxprs_in_params(equation.params)
            yield from _unscanned(body.eqns, times * equation.params["length"])
        else:
            yield equation, times


def _matmuls(equation: Any, times: int = 1) -> Iterator[Matmul]:
    name, shapes = equation.primitive.name, _shapes(equation)
    if name == "dot_general":
        (summed, _), (paired, _) = equation.params["dimension_numbers"]
        depth, count = (math.prod(shapes[0][d] for d in group) for group in (summed, paired))
        height, width = (math.prod(shape) // depth // count for shape in shapes)
        if count % ROWS == 0:
            yield Matmul(height, depth, width, times * count // ROWS, with_weights=False)
        elif _has_rows(sides := (height, width)):
            height, width = sides if height % ROWS == 0 else sides[::-1]
            yield Matmul(height // ROWS, depth, width, times * count)
    elif name == "conv_general_dilated":
        width = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
        height = equation.outvars[0].aval.size / width / ROWS
        yield Matmul(height, math.prod(shapes[1]) // width, width, times)
    times *= equation.params["length"] if name == "scan" else 1
    for inner in jaxprs_in_params(equation.params):
        for each in inner.eqns:
            yield from _matmuls(each, times)


def _shapes(equation: Any) -> list[tuple[int, ...]]:
    return [getattr(given.aval, "shape", ()) for given in equation.invars]


def _has_rows(shape: tuple[int, ...]) -> bool:
    return any(size and size % ROWS == 0 for size in shape)


def _stored(matmul: Matmul) -> float:
    return matmul.height * matmul.width * matmul.times


def _merged(matmuls: list[Matmul]) -> tuple[Matmul, ...]:
    counts: dict[Matmul, float] = {}
    for matmul in matmuls:
        kind = matmul._replace(times=0)
        counts[kind] = counts.get(kind, 0) + matmul.times
    return tuple(kind._replace(times=count) for kind, count in counts.items())
