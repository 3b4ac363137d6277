"""Trains from the latest checkpoint, or from the start, to the last step."""

import contextlib

import numpy as np
from jax.sharding import Mesh

from tpuflow.components.engine import arrays, hosts, interruption
from tpuflow.components.engine.network import Network
from tpuflow.components.engine.placement import Placement
from tpuflow.components.engine.prefetch import prefetch
from tpuflow.components.evaluate.measure import Measurer
from tpuflow.components.handoffs import Run, Trained
from tpuflow.components.train import saving, update
from tpuflow.components.train.batches import host_batches
from tpuflow.components.train.metrics_log import MetricsLog
from tpuflow.components.train.monitor import Monitor
from tpuflow.components.train.order import Order
from tpuflow.core import progress, sharding
from tpuflow.core.dataset import Blocks, Dataset
from tpuflow.core.errors import Interrupted
from tpuflow.models.spec import specify

MAX_VALIDATION_ROWS = 50_000  # so that a huge validation split cannot dwarf the training


def train(run: Run, dataset: Dataset, mesh: Mesh) -> Trained:
    settings = run.settings
    network = Network(specify(settings, dataset.preprocessing), mesh, settings.compute_dtype)
    start, state = _starting_point(run, network)
    if start < settings.train.steps:
        state = _run_steps(run, dataset, network, start, state)
    return Trained(
        status="ran",
        execution=run.execution,
        steps=settings.train.steps,
        resumed_from_step=start,
        weights_sha256=arrays.sha256(state["weights"]),
    )


def _starting_point(run: Run, network: Network) -> tuple[int, arrays.Groups]:
    train = run.settings.train
    if not (restored := saving.restore(run, update.state_shapes(network))):
        return 0, update.initial_state(network, train.seed)
    checkpoint, state = restored
    progress.note(f"Resuming from step {checkpoint.step:,}")
    if checkpoint.planned_steps != train.steps:
        before = train.model_copy(update={"steps": checkpoint.planned_steps})
        old, new = (float(update.learning_rate(t, checkpoint.step)) for t in (before, train))
        progress.note(
            f"train.steps went from {before.steps:,} to {train.steps:,}, and the schedule follows "
            f"it: the learning rate moves from {old:.3g} to {new:.3g}"
        )
    return checkpoint.step, state


def _run_steps(
    run: Run, dataset: Dataset, network: Network, start: int, state: arrays.Groups
) -> arrays.Groups:
    train = run.settings.train
    blocks = Blocks(run.layout, dataset.splits["train"])
    validation = Blocks(run.layout, dataset.splits.get("validation", ()))
    placement = Placement(sharding.batch_sharding(network.mesh), train.batch_size)
    order = Order(blocks.sizes, train.batch_size, train.seed)
    rows = host_batches(blocks, network.task, order, placement.slots, range(start, train.steps))
    measurer, saver = Measurer(network, train.batch_size), saving.Saver(run, network.spec)
    progress.emit("progress", "compiling the training step")
    train_step = update.compile_step(network, train)
    monitor = Monitor(train, MetricsLog(run, start, writes=hosts.is_leader()), start)

    def validate(step: int) -> dict[str, float]:
        if not validation.rows:
            return {}
        metrics = measurer.measure(state["weights"], validation, MAX_VALIDATION_ROWS).metrics
        shown = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        progress.note(f"Step {step:,} on validation: {shown}")
        return metrics

    with contextlib.ExitStack() as stack:
        must_leave = stack.enter_context(interruption.watch())
        batches = stack.enter_context(contextlib.closing(prefetch(map(placement.put, rows))))
        for step, batch in enumerate(batches, start + 1):
            state, readings = train_step(state, batch, np.int32(step - 1))
            monitor.add(step, readings)
            saver.check()
            due = step == train.steps or step % run.settings.checkpoint.every_steps == 0
            leaving = must_leave(step) and step < train.steps
            if due or leaving:
                monitor.catch_up()
                saver.save(step, state, validate(step) if due else None)
            if leaving:
                saver.wait()
                hosts.barrier("saved to leave")
                raise Interrupted(f"Training was told to stop, and saved step {step:,}.")
        saver.wait()
    return state
