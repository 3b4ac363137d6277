"""The task `seq2seq`: a text from another, in rows that pack several such pairs."""

from tpuflow.core.schema import TARGET, input_column
from tpuflow.models.contracts import Arrays, Forward
from tpuflow.models.tasks.language import Language, Scores


class Seq2Seq(Language):
    def scores(self, forward: Forward, batch: Arrays) -> Scores:
        targets, segments = batch[input_column(TARGET)].swapaxes(0, 1)
        inputs = self.model_inputs(batch) | {"targets": targets, "target_segments": segments}
        probabilities, is_first = forward(inputs).score(targets)
        return Scores(probabilities, is_first, segments > 0, segments)
