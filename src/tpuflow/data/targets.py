"""What the train split's numeric labels say about how to learn them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tpuflow.core.columns import numeric_labels

SKEWED = 2  # as an exponential distribution is
SPREAD = 0.75  # of the mean, below which a squared error predicts nothing negative
SCALES = (5, 10, 20, 100)  # the usual highest ratings
_RATING = re.compile(r"rating|rated|star|score|grade|vote|review")
_COUNT = re.compile(r"count|play|click|view|visit|quantity|qty|amount|time|second|minute|purchase")


def suited_loss(targets: Sequence[np.ndarray]) -> dict[str, object]:
    """A squared error on a positive, skewed target serves the few large values and gives the many
    small ones negative predictions."""
    largest = [float(labels.max()) if labels.min() >= 0 else -1.0 for labels in targets]
    loss = "squared"
    if all(map(_is_skewed, targets)):
        loss = "gamma" if min(labels.min() for labels in targets) > 0 else "poisson"
    return {"loss": loss, "largest": tuple(largest) if largest[1:] else largest[0]}


def _is_skewed(labels: np.ndarray) -> bool:
    deviation, mean = labels.std(), labels.mean()
    is_spread = labels.min() >= 0 and deviation > SPREAD * mean > 0 and len(np.unique(labels)) > 2
    return is_spread and (((labels - mean) / deviation) ** 3).mean() > SKEWED


def liked_above(name: str, sample: pa.Table) -> float:
    """The middle of a scale of ratings. For clicks, counts and signed ratings it is 0."""
    values, counts = np.unique(numeric_labels(sample), return_counts=True)
    if values[0] < 0 or not 1 < values[-1] <= SCALES[-1]:
        return 0
    looks_so = values[-1] <= 10 and not _COUNT.search(name) and counts[0] < counts.sum() * 0.4
    if not _RATING.search(name) and not looks_so:
        return 0
    # On a scale that is in fact shorter, the highest rating must still count.
    middle = (1 + next(top for top in SCALES if values[-1] <= top)) / 2
    return float(middle if values[-1] > middle else (values[0] + values[-1]) / 2 - 1e-6)
