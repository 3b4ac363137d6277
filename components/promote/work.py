"""The promote step."""

import posixpath

from tpuflow.config.settings import Settings
from tpuflow.config.targets import current_target
from tpuflow.core import progress
from tpuflow.core.errors import TpuflowError
from tpuflow.inference.scores import Score
from tpuflow.inference.verdict import judge
from tpuflow.launch.deployment import follow_champion
from tpuflow.launch.scoring import scores_on_test
from tpuflow.preflight.contest import contest_with
from tpuflow.runs import notices, reuse
from tpuflow.runs.artifacts import Contest, Evaluated, Exported, Prepared, Run, Verdict
from tpuflow.runs.registry import Candidate, ModelManifest, Promotion, Registry, now
from tpuflow.runs.warnings import keep_warnings


def promote(run: Run, prepared: Prepared, exported: Exported, evaluated: Evaluated) -> Verdict:
    registry, version = Registry.of(run.settings), posixpath.basename(exported.uri)
    metrics = evaluated.measures.metrics
    score, start = scores_on_test(run, prepared, exported.uri)
    assert score

    def meet(contest: Contest) -> tuple[Score, Score]:
        *_, ours, theirs = scores_on_test(run, prepared, exported.uri, contest)
        assert ours and theirs
        return ours, theirs

    while True:  # again if another run was promoted meanwhile, because that is the one to beat
        history = registry.promotions()
        last = history[-1] if history else None
        champion = last if last and last.version else None
        earlier = next((found for found in history if _alike(found.version, version)), None)
        if earlier and not run.is_rehearsal:
            _announce(run)
            return _repeated(run, earlier, history[-1])
        contest = contest_with(run, prepared.dataset, champion) if champion else None
        promoted, reason = judge(run.settings, score, start, contest, meet)
        if run.is_rehearsal:
            outcome = "would be promoted" if promoted else "would not be either"
            reason = f"a rehearsal is never promoted. In a real run, this model {outcome}: {reason}"
            return Verdict(status="ran", promoted=False, reason=reason)
        if not promoted:
            _catch_up(run, last)
            return Verdict(status="ran", promoted=False, reason=reason)
        if why := _held(run, prepared, champion):
            approval = f"To approve it, use `tpuflow models promote CONFIG {version}`"
            said = f"{reason}. It is left as a candidate, because {why}. {approval}"
            if registry.nominate(version, Candidate(run_id=run.run_id, reason=reason)):
                notices.post(run, "candidate", said, model=exported.uri, metrics=dict(metrics))
            _catch_up(run, last)
            return Verdict(status="ran", promoted=False, is_candidate=True, reason=said)
        record = Promotion(
            number=last.number + 1 if last else 1,
            version=version,
            run_id=run.run_id,
            metrics=metrics,
            reason=reason,
            by=run.settings.promote.by or run.occasion.by,
            time=now(),
        )
        if registry.add(record):
            _announce(run, is_new=True)
            return Verdict(status="ran", promoted=True, reason=reason)


def tell_of(run: Run, exported: Exported, evaluated: Evaluated, verdict: Verdict) -> None:
    if verdict.promoted:
        said = f"{posixpath.basename(exported.uri)} is the champion: {verdict.reason}"
        metrics = dict(evaluated.measures.metrics)
        notices.post(run, "promotion", said, model=exported.uri, metrics=metrics)


def _held(run: Run, prepared: Prepared, champion: Promotion | None) -> str:
    """Say why a model that has won needs a person's approval, if it does."""
    if shifted := [
        it.column for it in prepared.drift if it.is_gross and it.source == "data.source"
    ]:
        return f"its data has a gross shift in {', '.join(shifted):.200}"
    if run.settings.promote.mode == "manual":
        return "promote.mode is manual"
    if changed := run.occasion.experiment:
        return f"the run's form changed {', '.join(changed):.200}"
    if champion and run.is_dated:
        lineage = ModelManifest.of(Registry.of(run.settings).uri(champion.version)).lineage
        if str(run.date) < (newest := lineage.date or lineage.created[:10]):
            return f"it is of {run.date}, and the champion of {newest}"
    return ""


def announce(settings: Settings, deploys: bool = True, refresh: bool = False) -> None:
    """Pass the last promotion on to those who do not read the records."""
    registry = Registry.of(settings)
    registry.publish()
    try:
        follow_champion(settings, deploys, refresh)
    except TpuflowError as error:
        # Or a person would repeat a rollback, and so go further back.
        champion = registry.champion()
        state = f"The champion is {champion.version}" if champion else "There is no champion"
        retry = "Once that is mended, `tpuflow models deploy CONFIG` passes it on."
        error.args = (f"{error} {state} all the same. {retry}",)
        raise


def _announce(run: Run, is_new: bool = False) -> None:
    """A local run deploys nothing: no image need hold its code, and kubectl may point anywhere."""
    deploys = bool(current_target())
    announce(run.settings, deploys)
    if is_new and run.settings.deploy.to and not deploys:
        progress.warn("A local run does not deploy its champion. Use `tpuflow models deploy`")
    keep_warnings(run)


def _catch_up(run: Run, last: Promotion | None) -> None:
    """The last promotion's run may have been cut off, or the copy of its record be damaged."""
    copy = reuse.find(Promotion, Registry.of(run.settings).uri("champion.json"))
    if last != copy or (run.settings.deploy.to and current_target()):
        _announce(run)


def _alike(version: str, other: str) -> bool:
    """A version's name ends in the fingerprint of its weights, which another run can reach too."""
    return version.rpartition("-")[2] == other.rpartition("-")[2]


def _repeated(run: Run, earlier: Promotion, champion: Promotion) -> Verdict:
    """A model is promoted once, so that a schedule does not undo a rollback."""
    if earlier.run_id == run.run_id and champion.version == earlier.version:
        return Verdict(status="reused", promoted=True, reason=earlier.reason)
    how = "has been replaced" if champion.version else "was the champion, which has been retired"
    how = "is the champion already" if champion.version == earlier.version else how
    return Verdict(status="reused", promoted=False, reason=f"this model, {earlier.version}, {how}")
