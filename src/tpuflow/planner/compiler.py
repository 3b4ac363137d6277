"""Asks the TPU compiler whether a program fits, and keeps its answers in storage."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.layout import Layout
from tpuflow.core.lifeline import Lifeline
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel.compiler_options import FLAG_VARIABLES
from tpuflow.planner.text import mesh_text
from tpuflow.planner.workload import Workload
from tpuflow.runs import reuse
from tpuflow.runs.fingerprints import code_fingerprint, custom_fingerprints

ProgramName = Literal["train", "evaluate", "predict"]
MAX_SECONDS, TICK_SECONDS = 1800, 30
_MODULE = "tpuflow.planner.compiling"
# The settings that shape the step. An option such as `mu_dtype` changes the optimizer's state.
_OF_TRAINING = {"batch_size", "remat", "accumulation", "augment", "quantize"}
_OF_TRAINING |= {"optimizer", "optimizer_options"}


class Question(Manifest):
    FORMAT = "question"

    program: ProgramName
    settings: Settings
    spec: ModelSpec


class Answer(Manifest):
    FORMAT = "answer"

    fits: bool
    bytes: int = 0  # on each device, at the peak
    fault: str = ""  # a refusal that is not for want of memory
    notes: tuple[str, ...] = ()  # on the tuned options that it refused


class Compiler:
    def __init__(self, storage: str) -> None:
        self._layout = Layout(storage)
        self.compiles, self.version, self.trouble = 0, "", ""
        try:
            self.version = importlib.metadata.version("libtpu")
        except importlib.metadata.PackageNotFoundError:
            self.trouble = "libtpu is not installed; on x86 Linux the extra `tpu` has it"
        self._code, self._noted = code_fingerprint(), set[str]()

    def ask(self, program: ProgramName, settings: Settings, workload: Workload) -> Answer | None:
        """Return nothing where the compiler cannot say."""
        if settings.hardware.platform != "tpu" or self.trouble:
            return None
        name = fingerprint(program, _inputs(program, settings, workload), self._toolchain())
        uri = self._layout.result("compiles", f"{name}.json")
        if known := reuse.find(Answer, uri):
            return known
        answer = self._compile(Question(program=program, settings=settings, spec=workload.spec))
        if answer and not answer.fault:  # which may be this machine's
            answer.write(uri)
        return answer

    def _toolchain(self) -> object:
        flags = [os.environ.get(name) for name in FLAG_VARIABLES]
        return self._code, self.version, flags

    def _compile(self, question: Question) -> Answer | None:
        settings, began = question.settings, time.monotonic()
        what = f"the step that would {question.program}, for {settings.hardware.name}"
        if question.program == "train":
            train = settings.train
            mesh = mesh_text(settings.mesh_shape)
            what += f" ({mesh}, remat {train.remat}, accumulation {train.accumulation})"
        progress.note(f"Compiling {what}")
        self.compiles += 1
        with tempfile.TemporaryDirectory(prefix="tpuflow-plan-") as folder, Lifeline() as lifeline:
            asked, answered, log = (
                str(Path(folder, name)) for name in ("asked", "answered", "log")
            )
            question.write(asked)
            environment = (
                os.environ
                | lifeline.environment
                | {
                    "JAX_PLATFORMS": "cpu",
                    "JAX_ENABLE_COMPILATION_CACHE": "false",
                    "TPU_SKIP_MDS_QUERY": "1",
                    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
                    "TPU_LOG_DIR": folder,
                }
            )
            command = [sys.executable, "-P", "-m", _MODULE, asked, answered]
            with open(log, "wb") as output:
                process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            try:
                while process.poll() is None and (spent := time.monotonic() - began) < MAX_SECONDS:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(TICK_SECONDS)
                        break
                    progress.emit("progress", f"compiling for {spent + TICK_SECONDS:.0f} s")
            finally:
                status = process.poll()
                process.kill()
                process.wait()
            if not (answer := Answer.find(answered)):
                self.trouble = _why(status, Path(log).read_text(errors="replace"))
                progress.warn(f"going on without the compiler: {self.trouble}")
        for note in sorted(set(answer.notes if answer else ()) - self._noted):
            self._noted.add(note)
            progress.note(note)
        return answer


def _why(status: int | None, log: str) -> str:
    if status is None:
        return f"it took over {MAX_SECONDS // 60} minutes"
    if status < 0:
        return f"signal {-status} ended it, perhaps for want of this machine's memory"
    return f"it failed with {(log.strip().splitlines() or ['no message'])[-1]:.300}"


def _inputs(program: ProgramName, settings: Settings, workload: Workload) -> list[Any]:
    """What shapes the program. Rates, seeds and the data's statistics are only constants in it."""
    spec, train = workload.spec, settings.train
    shapes = spec.preprocessing.row.describe(), len(spec.preprocessing.classes), workload.parameters
    place = settings.hardware.name, settings.mesh_shape, settings.compute_dtype
    by_program: dict[ProgramName, object] = {
        "train": train.model_dump(include=_OF_TRAINING),
        "evaluate": settings.inference_batch_size,
        "predict": (
            settings.predict.model_dump(
                include={"batch_size", "output", "max_new_tokens", "mesh", "top_k"}
            ),
            settings.predict.quantize,
            bool(settings.predict.source),
            train.global_batch,
            train.accumulation,
        ),
    }
    code = custom_fingerprints(settings)
    most_seen = spec.preprocessing.most_seen
    return [spec.task, spec.name, spec.options, most_seen, code, shapes, place, by_program[program]]
