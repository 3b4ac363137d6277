"""The rule for promotion."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tpuflow.config.settings import Settings
from tpuflow.inference.scores import Score, Scored
from tpuflow.models.catalogue import judged_metric
from tpuflow.runs.artifacts import Contest

CHANCE = 0.01  # that a model which is no better than its baseline passes for better
TELLING_ROWS = 50  # with fewer in test, only a very large lead can be told from chance
CONTEST_ROWS = 20
BY_HAND = "To decide it yourself, use `tpuflow models promote`"
START = "the starting model"


class Judgement(NamedTuple):
    promoted: bool
    reason: str


class Lead(NamedTuple):
    """Of one model over another on the same rows. It is positive where that is the better."""

    size: float
    margin: float

    def __str__(self) -> str:
        margin = f" ± {self.margin:.3g}" if math.isfinite(self.margin) else ", of unknown certainty"
        return f"a lead of {self.size:.3g}{margin}"


def lead_of(ours: Scored, theirs: Scored, name: str, sign: int) -> Lead:
    """The margin is the jackknife's, over folds that each hold whole groups and all copies."""
    from scipy.special import stdtrit

    size = sign * (ours.measures.metrics[name] - theirs.measures.metrics[name])
    folds = ours.without.keys() | theirs.without.keys()
    is_everywhere = all(name in it.metrics_without(f) for it in (ours, theirs) for f in folds)
    if len(folds) < 2 or not is_everywhere:
        return Lead(size, math.inf)
    leads = [ours.metrics_without(f)[name] - theirs.metrics_without(f)[name] for f in sorted(folds)]
    mean, count = sum(leads) / len(leads), len(leads)
    error = math.sqrt((count - 1) / count * sum((lead - mean) ** 2 for lead in leads))
    # Two or three folds that agree exactly do so by chance.
    margin = float(stdtrit(count - 1, 1 - CHANCE)) * error
    return Lead(size, margin if error or 2.0**-count < CHANCE else math.inf)


def baselines(score: Score, start: Score | None, metric: str) -> dict[str, Scored]:
    """The first is the one that a run reports."""
    guesses = {
        name: guess for name, guess in score.guesses.items() if guess.only_for in ("", metric)
    }
    return ({START: start} if start else {}) | guesses


def judge(
    settings: Settings,
    score: Score,
    start: Score | None,
    contest: Contest | None,
    meet: Callable[[Contest], tuple[Scored, Scored]],
) -> Judgement:
    """A model must reach the threshold, beat its baselines by more than chance, and beat the
    champion. `meet` scores both on the contest's rows."""
    name, metric = judged_metric(settings, score.metric)
    sign, metrics = metric.sign, score.measures.metrics
    if name not in metrics:
        return Judgement(False, f"the test rows give no {name}, for they lack a kind. {BY_HAND}")
    found, said = f"{name} {metrics[name]:.6g}", list[str]()
    if (threshold := settings.promote.threshold) is not None:
        # A threshold was written for some metric, whichever the data suggests.
        held, how = judged_metric(settings)
        value = metrics.get(held, 0)
        if how.sign * value < how.sign * threshold:
            return Judgement(False, f"{held} {value:.6g} misses the threshold of {threshold:g}")
        said.append(f"reaches the threshold of {threshold:g}" + f" for {held}" * (held != name))
    rivals, is_few = baselines(score, start, name), score.rows < TELLING_ROWS
    leads = {what: lead_of(score, rival, name, sign) for what, rival in rivals.items()}
    what = min(
        leads, key=lambda rival: (leads[rival].size > leads[rival].margin, leads[rival].size)
    )
    lead = leads[what]
    against = f"the baseline, {what} ({rivals[what].measures.metrics[name]:.6g}, {lead})"
    doubt = f"{score.rows:,} test rows are too few to tell that from chance"
    if lead.size <= 0:
        return Judgement(False, f"{found} does not beat {against}")
    if lead.size > lead.margin:
        said.append(f"beats {against}")
    elif is_few and not contest:
        said.append(f"beats {against}, though {doubt}")
    else:
        why = f": {doubt}. {BY_HAND}" if is_few else ""
        return Judgement(False, f"{found} does not beat {against} by more than chance{why}")
    for guess in score.guesses.values() if metric.guard in metrics and not is_few else ():
        if (sure := lead_of(score, guess, metric.guard, 1)).size <= sure.margin:
            guarded = f"{metric.guard} {metrics[metric.guard]:.6g}"
            return Judgement(
                False, f"{guarded} does not beat guessing by more than chance ({sure})"
            )
    passed = f"{found} {' and '.join(said)}"
    if not contest:
        return Judgement(True, f"{passed}. There is no champion to beat")
    wins, outcome = _against_champion(contest, meet, name, sign)
    return Judgement(wins, f"{passed}. {outcome}")


def _against_champion(
    contest: Contest, meet: Callable[[Contest], tuple[Scored, Scored]], name: str, sign: int
) -> tuple[bool, str]:
    if contest.rows < min(CONTEST_ROWS, contest.seen_rows):
        return False, (
            f"The champion was trained on {contest.seen_rows:,} of the test rows, or on their "
            f"copies or groups, which leaves too few ({contest.rows}) to compare the two. {BY_HAND}"
        )
    ours, theirs = meet(contest)
    if any(name not in it.measures.metrics for it in (ours, theirs)):
        return (
            False,
            f"The {contest.rows:,} test rows that neither has seen give no {name}. {BY_HAND}",
        )
    lead, values = (
        lead_of(ours, theirs, name, sign),
        [s.measures.metrics[name] for s in (ours, theirs)],
    )
    verb = "beats" if lead.size > 0 else "does not beat"
    outcome = f"its {values[0]:.6g} {verb} the champion's {values[1]:.6g} ({lead})"
    if contest.other_columns and lead.size <= 0:
        names = ", ".join(contest.other_columns)
        outcome += f". The champion also reads {names:.200}, which may give the label away"
        outcome += f". {BY_HAND}" * contest.is_known
    if contest.is_known:
        return lead.size > 0, f"On the {contest.rows:,} test rows that neither has seen, {outcome}"
    # Rows that the champion has seen can only have helped it, so a win stands.
    doubt = f"What the champion was trained on is unknown, and may include test rows: {outcome}"
    return lead.size > 0, doubt if lead.size > 0 else f"{doubt}. {BY_HAND}"
