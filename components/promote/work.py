"""The promote step."""

import posixpath

from tpuflow.components.evaluate.work import score_on_test
from tpuflow.components.handoffs import Evaluated, Exported, Prepared, Run, Verdict
from tpuflow.components.promote.verdict import judge
from tpuflow.components.registry import Promotion, Registry


def promote(run: Run, prepared: Prepared, exported: Exported, evaluated: Evaluated) -> Verdict:
    registry, version = Registry.of(run.settings), posixpath.basename(exported.uri)
    metrics = evaluated.measures.metrics
    if earlier := registry.promotion_of(version):
        registry.publish()
        return Verdict(status="reused", promoted=True, reason=earlier.reason)
    while True:  # again if another run was promoted meanwhile, because that is the one to beat
        champion = registry.champion()
        promoted, reason = judge(run.settings, metrics, None)
        if promoted and champion:
            rival = score_on_test(run, prepared, registry.uri(champion.version))
            promoted, reason = judge(run.settings, metrics, rival.measures.metrics)
        if not promoted:
            return Verdict(status="ran", promoted=False, reason=reason)
        number = champion.number + 1 if champion else 1
        record = Promotion(
            number=number, version=version, run_id=run.run_id, metrics=metrics, reason=reason
        )
        if registry.add(record):
            registry.publish()
            return Verdict(status="ran", promoted=True, reason=reason)
