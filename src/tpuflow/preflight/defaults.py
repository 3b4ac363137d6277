"""Chooses the length of training, and how often to validate, where the settings leave them open."""

import math

from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.config.settings import USUAL_BATCH, USUAL_INTERVAL, USUAL_STEPS
from tpuflow.core.errors import InputError
from tpuflow.data.processors import processor_for
from tpuflow.runs.artifacts import Run

STEPS_AN_EPOCH = 8  # at least, for which a small dataset of text, or for tuning, gets small batches
VALIDATIONS, LEAST_INTERVAL = 40, 25


def chosen_for(run: Run, rows: int) -> dict[str, int]:
    """`rows` are those of train, after packing. A run that has begun keeps what it began with."""
    settings, saved = run.settings, checkpoints(run)[-1:] if run.run_id else []
    train, packs = settings.train, processor_for(settings.model.name, settings.task).packs
    batch = train.batch_size or (saved[0].recipe["train.batch_size"] if saved else 0)
    steps = train.steps or (saved[0].planned_steps if saved and not train.epochs else 0)
    if settings.data.source == "synthetic" and not train.epochs:  # which is as long as one likes
        rows, steps = USUAL_STEPS * USUAL_BATCH, steps or USUAL_STEPS
    if not batch and not steps and (run.pretrained or packs):
        devices = 8 if settings.is_open else settings.hardware.devices
        fitting = 1 << max(0, (rows // STEPS_AN_EPOCH).bit_length() - 1)
        batch = min(USUAL_BATCH, max(fitting, devices * (train.accumulation or 1)))
    batch = batch or USUAL_BATCH
    epoch = rows / batch
    if train.epochs and not steps:
        steps = min(2**31 - 1, max(1, math.ceil(round(train.epochs * epoch, 6))))
    if saved and train.epochs and saved[0].step > steps:
        raise InputError(
            f"train.epochs: the run {run.run_id} has already had {saved[0].step / epoch:.3g}. Ask "
            "for at least that many, or use a new run id."
        )
    steps = steps or max(1, round(_steps(epoch, bool(run.pretrained), packs)))
    every = min(USUAL_INTERVAL, max(LEAST_INTERVAL, round(epoch), steps // VALIDATIONS))
    every = min(every, max(LEAST_INTERVAL, steps // 4))
    chosen = {
        "train.steps": (train.steps, steps),
        "train.batch_size": (train.batch_size, batch),
        "checkpoint.every_steps": (settings.checkpoint.every_steps, every),
    }
    return {key: value for key, (given, value) in chosen.items() if not given}


def _steps(epoch: float, is_tuned: bool, packs: bool) -> float:
    """Every row is read at least once. Fewer rows are read more often, and validation then picks
    the checkpoint from before they are learnt by heart."""
    if is_tuned:
        return max(epoch, min(3 * epoch, 10_000), min(10 * epoch, 100))
    if packs:
        return max(epoch, min(20 * epoch, USUAL_STEPS))
    return max(epoch, min(10 * epoch, 10_000), min(200 * epoch, USUAL_STEPS), 300)
