"""What each pipeline does. Steps go by this, and never by a pipeline's name."""

from dataclasses import dataclass

from tpuflow.core.errors import InputError, suggest


@dataclass(frozen=True)
class PipelineKind:
    jobs: tuple[str, ...]  # that take an accelerator, the main one first
    has_trials: bool = False  # which train in its place, each as a run of its own
    is_trial: bool = False

    @property
    def trains(self) -> bool:
        return "train" in self.jobs

    @property
    def predicts(self) -> bool:
        return "predict" in self.jobs

    @property
    def runs_command(self) -> bool:
        return "command" in self.jobs


KINDS = {
    "train": PipelineKind(("train", "evaluate", "predict")),
    "predict": PipelineKind(("predict",)),
    "sweep": PipelineKind(("train", "evaluate"), has_trials=True),
    "command": PipelineKind(("command",)),
    "trial": PipelineKind(("train", "evaluate"), is_trial=True),
}
PIPELINES = tuple(name for name, kind in KINDS.items() if not kind.is_trial)


def kind_of(pipeline: str) -> PipelineKind:
    if pipeline not in KINDS:
        raise InputError(f"There is no pipeline {pipeline!r:.80}. {suggest(pipeline, PIPELINES)}")
    return KINDS[pipeline]
