"""Tries a user's model or task on shapes, so that its mistakes show before a chip is asked for."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.models import axes
from tpuflow.models.calling import Bound, call
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import VECTORS, Arrays
from tpuflow.models.custom import KEY, shapes_fingerprint
from tpuflow.models.layers.embedding_table import Table
from tpuflow.models.runtime import Runtime
from tpuflow.models.spec import ModelSpec
from tpuflow.models.tasks.base import Task
from tpuflow.parallel.sharding import AXIS_RULES, one_cpu_mesh

ROWS = 3


def tried(spec: ModelSpec) -> ModelSpec:
    """Return it with the fingerprints of a custom model."""
    name, task, shapes = spec.name, spec.make_task(), list[str]()
    runtime = Runtime(one_cpu_mesh())
    options = {key: it for key, it in spec.options.items() if not key.startswith("tpuflow_")}
    spec = spec.model_copy(update={"options": options})

    def trial() -> None:
        with user_code.blamed(KEY, f"building {name}"):
            module = spec.make_model(jnp.float32, runtime, nnx.Rngs(0), task)
        bind = functools.partial(
            spec.bind_new, dtype=jnp.float32, runtime=runtime, rngs=nnx.Rngs(0)
        )
        shapes.append(shapes_fingerprint(module))
        _check_axes(name, module)
        _check_real(name, module)
        key, rows = jax.random.key(0), task.example(ROWS)
        batch = _with_vectors(module, task, task.for_training(rows, key))
        main = jax.tree.leaves(next(iter(task.model_inputs(batch).values())))[0]
        with user_code.blamed(KEY, f"calling {name} on an array {main.shape}"):
            task.losses(task.outputs(bind(module, key), batch), batch)
            model, batch = bind(module, None), _with_vectors(module, task, rows)
            task.answers(model, batch)
            if task.custom.reference:
                task.totals(task.outputs(model, batch), batch)
        if task_entry(spec.task).generates and hasattr(model, "prefill"):
            with user_code.blamed(KEY, f"generating with {name}"):
                _try_generation(model, task, batch)

    jax.eval_shape(trial)
    if not user_code.is_reference(name):
        return spec
    found = {"tpuflow_code": user_code.fingerprint(name, KEY), "tpuflow_shapes": shapes[0]}
    return spec.model_copy(update={"options": options | found})


def _with_vectors(module: nnx.Module, task: Task, batch: Arrays) -> Arrays:
    tables = [found for _, found in nnx.iter_graph(module) if isinstance(found, Table)]
    wanted = zip(tables, task.lookups(batch), strict=False)
    return batch | {VECTORS: [table[...][rows] for table, rows in wanted]}


def _try_generation(model: Bound, task: Task, batch: Arrays) -> None:
    logits, cache = call(model.prefill, task.model_inputs(batch), max_new_tokens=2)

    def step(cache: object, _: None) -> tuple[object, jax.Array]:
        return model.decode_step(jnp.zeros(ROWS, jnp.int32), cache)[::-1]

    for found in (logits, jax.lax.scan(step, cache, length=1)[1][0]):
        if found.ndim != 2 or found.shape[1] < task.signature.outputs:
            fix = "`prefill` and `decode_step` give the logits of one token for each row."
            raise task.misfit(found, (ROWS, task.signature.outputs), fix)


def _check_real(name: str, module: nnx.Module) -> None:
    for path, found in jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(module))):
        if jnp.issubdtype(getattr(found, "dtype", float), jnp.complexfloating):
            raise InputError(
                f"{KEY}: {jax.tree_util.keystr(path, simple=True, separator='.')} of {name} is "
                "complex. Keep its real and imaginary parts as two weights, and join them with "
                "jax.lax.complex where they are used."
            )


def _check_axes(name: str, module: nnx.Module) -> None:
    rules = axes.rules_of(module)
    for path, found in nnx.iter_graph(module):
        if isinstance(found, nnx.Variable) and (odd := axes.unknown_in(axes.axes_of(found, rules))):
            raise InputError(
                f"{KEY}: {'.'.join(map(str, path))} of {name} has the axis {odd[0]!r:.40}. Use one "
                f"of {', '.join(AXIS_RULES)}, or give the class an attribute such as "
                f'sharding_rules = {{"{odd[0]:.40}": "tensor"}}.'
            )
