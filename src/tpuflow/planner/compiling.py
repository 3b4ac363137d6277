"""Compiles one program for a TPU that is not there: `python -m` this, with a question's file.

It is a process of its own, because libtpu keeps its memory and may end the process that loads it.
"""

import re
import sys

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from tpuflow.config.settings import Settings
from tpuflow.core import lifeline, progress
from tpuflow.data.prediction_rows import row_to_predict
from tpuflow.engine.network import Network
from tpuflow.inference.evaluator import Evaluator
from tpuflow.inference.layout import mesh_to_predict
from tpuflow.inference.predictor import answerer
from tpuflow.parallel.compiler_options import refusals
from tpuflow.parallel.sharding import make_mesh
from tpuflow.planner.compiler import Answer, Question
from tpuflow.training.train_step import traced_step

# Older versions of libtpu have the second wording.
_NEEDED = re.compile(r"\(([\d.]+)([KMGT])\) exceeds available HBM|Used ([\d.]+)([KMGT]) of \S+ hbm")


def absent_mesh(settings: Settings) -> Mesh:
    slice_ = settings.hardware
    options: dict[str, object] = {"num_slices": slice_.slices}
    if slice_.chip.name == "v4":
        options["chip_config_name"] = "megacore"  # one device a chip, as Cloud TPUs are set up
    if slice_.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    found = topologies.get_topology_desc(f"{slice_.chip.name}:{slice_.topology}", "tpu", **options)
    return make_mesh(settings.mesh_shape, found.devices, slice_.slices)


def answer(question: Question) -> Answer:
    mesh = absent_mesh(question.settings)
    try:
        needs = traced_program(question, mesh).lower().compile().memory_analysis()
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        if found := _NEEDED.search(str(error)):
            number, unit = filter(None, found.groups())
            return Answer(fits=False, bytes=int(float(number) * 1024 ** (1 + "KMGT".index(unit))))
        return Answer(fits=False, fault=" ".join(str(error).split())[:400])
    assert needs
    return Answer(fits=True, bytes=needs.peak_memory_in_bytes)


def traced_program(question: Question, mesh: Mesh) -> jax.stages.Traced:
    """The program that a job would run, from shapes alone. The mesh may be abstract."""
    settings, spec = question.settings, question.spec
    train, predict, dtype = settings.train, settings.predict, settings.compute_dtype
    if question.program == "train":
        return traced_step(Network(spec, mesh, dtype, train.remat, train.quantize), train)
    if question.program == "evaluate":
        return Evaluator(Network(spec, mesh, dtype), settings.inference_batch_size).traced()
    row = row_to_predict(predict, spec) if predict.source else spec.preprocessing.row
    mesh = mesh_to_predict(settings, spec, row, mesh)
    network = Network(spec, mesh, dtype, quantize=predict.quantize)
    return answerer(settings, network, row).traced()


if __name__ == "__main__":
    lifeline.follow()
    progress.mute()  # the planner passes the notes on, once for all its questions
    answered = answer(Question.read(sys.argv[1]))
    answered.model_copy(update={"notes": tuple(refusals.values())}).write(sys.argv[2])
