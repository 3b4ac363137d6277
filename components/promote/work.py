"""The promote step."""

import posixpath

from tpuflow.config.settings import Settings
from tpuflow.inference.scores import Score
from tpuflow.inference.verdict import judge
from tpuflow.launch.scoring import scores_on_test
from tpuflow.preflight.contest import contest_with
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Contest, Evaluated, Exported, Prepared, Run, Verdict
from tpuflow.runs.registry import Promotion, Registry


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
        champion = history[-1] if history else None
        earlier = next((found for found in history if _alike(found.version, version)), None)
        if earlier and not run.is_rehearsal:
            announce(run.settings)
            return _repeated(run, earlier, history[-1])
        contest = contest_with(run, prepared.dataset, champion) if champion else None
        promoted, reason = judge(run.settings, score, start, contest, meet)
        if run.is_rehearsal:
            outcome = "would be promoted" if promoted else "would not be either"
            reason = f"a rehearsal is never promoted. In a real run, this model {outcome}: {reason}"
            return Verdict(status="ran", promoted=False, reason=reason)
        if not promoted:
            # Its run was cut off, or the copy is damaged.
            if champion != reuse.find(Promotion, registry.uri("champion.json")):
                announce(run.settings)
            return Verdict(status="ran", promoted=False, reason=reason)
        number = champion.number + 1 if champion else 1
        record = Promotion(
            number=number, version=version, run_id=run.run_id, metrics=metrics, reason=reason
        )
        if registry.add(record):
            announce(run.settings)
            return Verdict(status="ran", promoted=True, reason=reason)


def announce(settings: Settings) -> None:
    """Pass the last promotion on to those who do not read the records."""
    Registry.of(settings).publish()
    if settings.vertex.model_id:
        from tpuflow.components.promote.vertex_registry import register_champion

        register_champion(settings)


def _alike(version: str, other: str) -> bool:
    """A version's name ends in the fingerprint of its weights, which another run can reach too."""
    return version.rpartition("-")[2] == other.rpartition("-")[2]


def _repeated(run: Run, earlier: Promotion, champion: Promotion) -> Verdict:
    """A model is promoted once, so that a schedule does not undo a rollback."""
    if earlier.run_id == run.run_id and champion.version == earlier.version:
        return Verdict(status="reused", promoted=True, reason=earlier.reason)
    how = "is the champion already" if champion.version == earlier.version else "has been replaced"
    return Verdict(status="reused", promoted=False, reason=f"this model, {earlier.version}, {how}")
