"""Trains from the latest checkpoint, or from the start, to the last step."""

import contextlib
import functools
import time

import jax
import numpy as np
from jax.sharding import Mesh

from tpuflow.checkpoints import arrays
from tpuflow.checkpoints.catalogue import Checkpoint, steps_done
from tpuflow.checkpoints.loading import open_lookups
from tpuflow.checkpoints.pretrained.loading import given_weights
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core import progress
from tpuflow.core.errors import InputError, Interrupted
from tpuflow.data.batch_order import BatchOrder, MixedOrder
from tpuflow.data.batches import host_batches
from tpuflow.data.blocks import Blocks
from tpuflow.data.prefetch import in_background, prefetch
from tpuflow.engine import compilations, hosts, interruption
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.placement import Placement
from tpuflow.parallel import sharding
from tpuflow.runs.artifacts import Run, Trained
from tpuflow.runs.bases import Base
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.metrics_log import MetricsLog, log_validation
from tpuflow.training import record, saving, throughput, train_step
from tpuflow.training.fitting import Fitted, fit_step
from tpuflow.training.frozen_base import frozen_base
from tpuflow.training.monitor import Monitor
from tpuflow.training.profiling import Profiler
from tpuflow.training.save_clock import SaveClock
from tpuflow.training.schedules import learning_rate
from tpuflow.training.validation import Validator


def train(run: Run, dataset: Dataset, mesh: Mesh) -> Trained:
    settings = run.settings
    network = Network(spec_of(run, dataset.preprocessing), mesh, settings.compute_dtype)
    open_lookups(network, run.layout.lookups(dataset.preprocessing.lookups))
    # The step compiles while the weights are made or read, unless it is likely not to be needed.
    fit = functools.partial(_fitted, run, network)
    fitted = fit if steps_done(run) == settings.train.total_steps else in_background(fit)
    checkpoint, state, base = _starting_point(run, network)
    start, validate = (
        checkpoint.step if checkpoint else 0,
        Validator(run, dataset, network, checkpoint),
    )
    saver = saving.Saver(run, network.spec, mesh, base)
    if checkpoint and checkpoint.validation is None and _is_due(run, start):  # saved in a hurry
        found = validate(start, state["weights"])
        hosts.on_leader("logging", lambda: log_validation(run, start, found["validation"]))
        saver.amend(state["weights"], found, checkpoint)
        hosts.on_leader("validating", saver.wait)
    last = start
    if start < settings.train.total_steps and not validate.is_out_of_patience:
        hosts.on_leader("starting", lambda: record.forget(run))
        saver.warm_up(state)
        last = _run_steps(run, dataset, network, start, state, validate, fitted(), saver)
    if last < settings.train.total_steps:
        progress.note(f"Stopped at step {last:,}, after {validate.stale} validations with no gain")
    return Trained(status="ran", execution=run.execution, steps=last, resumed_from_step=start)


def _fitted(run: Run, network: Network) -> Fitted:
    with compilations.storing():
        return fit_step(run.settings, network.spec, network.mesh, run.plan)


def _is_due(run: Run, step: int) -> bool:
    """Whether this step's checkpoint is measured on validation, and so may be the best."""
    return step == run.settings.train.total_steps or step % run.settings.checkpoint.interval == 0


def _starting_point(
    run: Run, network: Network
) -> tuple[Checkpoint | None, arrays.Groups, Base | None]:
    train, base, frozen = run.settings.train, None, Weights()
    if not (restored := saving.restore(run, train_step.state_shapes(network, train))):
        if network.base and run.pretrained:
            base, frozen = frozen_base(run, network, None)
        given = given_weights(run, network, network.shapes.keys() - frozen.keys()) | frozen
        return None, train_step.initial_state(network, train.seed, given, train), base
    checkpoint, state = restored
    if checkpoint.base:
        base, frozen = frozen_base(run, network, checkpoint.base)
        state["weights"] |= frozen
    progress.note(f"Resuming from step {checkpoint.step:,}")
    if checkpoint.planned_steps != train.total_steps:
        before = train.model_copy(update={"steps": checkpoint.planned_steps})
        old, new = (float(learning_rate(t, checkpoint.step)) for t in (before, train))
        progress.note(
            f"train.steps went from {before.steps:,} to {train.steps:,}, and the schedule follows "
            f"it: the learning rate moves from {old:.3g} to {new:.3g}"
        )
    return checkpoint, state, base


def _train_rows(run: Run, dataset: Dataset) -> tuple[Blocks, BatchOrder | MixedOrder]:
    train, weights = run.settings.train, [it.weight for it in run.settings.data.mixture]
    if not weights:
        blocks = Blocks(run.layout, dataset.splits["train"])
        return blocks, BatchOrder(blocks.sizes, train.global_batch, train.seed)
    each = dataset.by_source("train", len(weights))
    sizes = [Blocks(run.layout, shards).sizes for shards in each]
    blocks = Blocks(run.layout, [shard for shards in each for shard in shards])
    return blocks, MixedOrder(sizes, weights, train.global_batch, train.seed)


def _run_steps(
    run: Run,
    dataset: Dataset,
    network: Network,
    start: int,
    state: arrays.Groups,
    validate: Validator,
    fitted: Fitted,
    saver: saving.Saver,
) -> int:
    """Return the last step."""
    train = run.settings.train
    blocks, order = _train_rows(run, dataset)
    placement = Placement(sharding.batch_sharding(network.mesh), train.global_batch)
    rows = host_batches(
        blocks, network.task, order, placement.slots, range(start, train.total_steps)
    )
    train_step, remat, microbatches = fitted
    if microbatches > 1 and not train.accumulation:
        progress.note(
            f"To fit in memory, each batch is {microbatches} microbatches, with remat {remat}"
        )
    log = MetricsLog(run, start, writes=hosts.is_leader())
    times = throughput.Throughput(run.settings, network.spec, log.earlier, start)
    monitor = Monitor(train, log, times, start)
    clock, profiler = SaveClock(run.settings.checkpoint.every_minutes, start), Profiler(run)

    def save(step: int) -> None:
        monitor.catch_up()
        with times.timing(throughput.CHECKPOINT):
            log.flush()  # first, so that no saved step is missing from it
            saver.save(step, state, validate.stale)
        is_measured = _is_due(run, step) and not is_leaving(step)
        with times.timing(throughput.VALIDATION):
            found = validate(step, state["weights"]) if is_measured else {}
        with times.timing(throughput.CHECKPOINT):
            log.add_validation(step, found.get("validation", {}))
            saver.amend(state["weights"], found)
        clock.restart()

    def is_leaving(step: int) -> bool:
        return start < step < train.total_steps and must_leave()

    def leave_if_told(step: int) -> None:
        if not is_leaving(step):
            return
        progress.note(
            f"Told to stop, so saving step {step:,}. If that is cut short, the run goes on from "
            "the last whole checkpoint."
        )
        if saver.step != step:
            save(step)
        saver.wait()
        profiler.after(step, state, is_last=True)
        hosts.barrier("saved to leave")
        progress.note(f"Saved step {step:,}")
        raise Interrupted(f"Training was told to stop, and saved step {step:,}.")

    with contextlib.ExitStack() as stack:
        must_leave = stack.enter_context(interruption.watch())
        batches = stack.enter_context(contextlib.closing(prefetch(map(placement.put, rows))))
        for step, batch in enumerate(times.waiting_for(batches), start + 1):
            leave_if_told(step - 1)  # while it saved, validated or waited for the batch
            profiler.before(step, state)
            dispatched = time.monotonic()
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                state, metrics = train_step(state, batch, np.int32(step - 1))
            monitor.add(step, metrics)
            monitor.wait_if_long(dispatched)
            saver.check()
            leave_if_told(step)
            profiler.after(step, state, is_last=step == train.total_steps)
            if _is_due(run, step) or clock.is_due(step, state):
                save(step)
            if validate.is_out_of_patience:
                profiler.after(step, state, is_last=True)
                break
        saver.wait()
    is_real = not run.is_rehearsal and jax.default_backend() == run.settings.hardware.platform
    if is_real and hosts.is_leader():
        with contextlib.suppress(OSError, InputError):  # later plans are then merely cautious
            record.record_timing(run, network.spec, start, remat, microbatches)
    return step
