"""The task `seq2seq`: a text from another, in rows that pack several such pairs."""

from tpuflow.core.schema import TARGET, input_column
from tpuflow.models.contracts import Arrays
from tpuflow.models.tasks.language import Language, Targets


class Seq2Seq(Language):
    def model_inputs(self, batch: Arrays) -> Arrays:
        targets, _, segments, *_ = self.targets(batch)
        return super().model_inputs(batch) | {"targets": targets, "target_segments": segments}

    def targets(self, batch: Arrays) -> Targets:
        tokens, segments = batch[input_column(TARGET)].swapaxes(0, 1)
        return Targets(tokens, segments > 0, segments)
