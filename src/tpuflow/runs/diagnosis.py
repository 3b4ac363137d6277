"""Where a model fails on the test split."""

from tpuflow.core.manifests import Record


class Slice(Record):
    column: str
    value: str
    rows: int
    metrics: dict[str, float]


class ShownAnswer(Record):
    id: str
    prompt: str  # its end
    reference: str
    answer: str
    before: str | None = None  # the starting model's


class Diagnosis(Record):
    slices: tuple[Slice, ...] = ()
    worst: tuple[dict[str, str], ...] = ()  # rows, as predictions show them
    # By column, how each metric changes when its values are shuffled.
    shuffled: dict[str, dict[str, float]] = {}
    answers: tuple[ShownAnswer, ...] = ()  # the same few for every model
