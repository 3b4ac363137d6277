"""The rule for promotion."""

from collections.abc import Mapping
from typing import NamedTuple

from tpuflow.core.settings import Settings
from tpuflow.models.catalogue import judged_metric


class Judgement(NamedTuple):
    promoted: bool
    reason: str


def judge(
    settings: Settings, metrics: Mapping[str, float], champion: Mapping[str, float] | None
) -> Judgement:
    """A model must reach the threshold, and beat the champion on the same test rows."""
    name, metric = judged_metric(settings.task, settings.promote.metric)
    sign, value = 1 if metric.higher_is_better else -1, metrics[name]
    threshold, found = settings.promote.threshold, f"{name} {value:.6g}"
    if threshold is not None and sign * value < sign * threshold:
        return Judgement(False, f"{found} misses the threshold of {threshold:g}")
    if champion is not None:
        wins = sign * value > sign * champion[name]
        verb = "beats" if wins else "does not beat"
        return Judgement(wins, f"{found} {verb} the champion's {champion[name]:.6g}")
    if threshold is not None:
        return Judgement(True, f"{found} reaches the threshold of {threshold:g}")
    return Judgement(True, f"{found}, with no threshold and no champion to beat")
