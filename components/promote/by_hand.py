"""Promotions, rollbacks and retirements that a person orders."""

from collections.abc import Callable

from tpuflow.checkpoints.catalogue import model_damage
from tpuflow.components.promote.work import announce
from tpuflow.config.settings import Settings
from tpuflow.core import identity
from tpuflow.core.errors import InputError
from tpuflow.runs.registry import Promotion, Registry, now


def promote_version(settings: Settings, version: str, reason: str = "") -> Promotion:
    if "/" in version or version == "champion":
        raise InputError("VERSION: must be one that `tpuflow models list` shows.")
    registry = Registry.of(settings)
    _check_whole(registry.locate(version, "VERSION"))
    candidate = registry.candidate(version)
    usual = f"approved by hand: {candidate.reason}" if candidate else "promoted by hand"
    return _record(settings, lambda _: version, reason or usual, is_rollback=False)


def retire(settings: Settings, reason: str = "") -> Promotion:
    """Leave no champion, so that the next model has none to meet. The version stays."""

    def nothing(history: list[Promotion]) -> str:
        if not history:
            raise InputError(f"{settings.name} has no champion to retire.")
        return ""

    return _record(settings, nothing, reason or "retired by hand", is_rollback=False)


def roll_back(settings: Settings, reason: str = "") -> Promotion:
    """Each further rollback goes further back. The first undoes a retirement."""

    def previous(history: list[Promotion]) -> str:
        line: list[str] = []
        for promotion in history:
            line = _without_last(line) if promotion.is_rollback else [*line, promotion.version]
        if not (line := _without_last(line)):
            raise InputError(f"{settings.name} has no earlier champion. Promote a version instead.")
        _check_whole(Registry.of(settings).uri(line[-1]))
        return line[-1]

    return _record(settings, previous, reason or "rolled back by hand", is_rollback=True)


def _without_last(line: list[str]) -> list[str]:
    """A rollback passes over the times with no champion."""
    return _without_last(line[:-1]) if line[-2:-1] == [""] else line[:-1]


def _check_whole(uri: str) -> None:
    if damage := model_damage(uri):
        raise InputError(f"{damage} Restore that version, or promote another.")


def _record(
    settings: Settings, choose: Callable[[list[Promotion]], str], reason: str, is_rollback: bool
) -> Promotion:
    registry = Registry.of(settings)
    while True:
        version = choose(history := registry.promotions())
        if history and history[-1].version == version and not is_rollback:
            break
        record = Promotion(
            number=history[-1].number + 1 if history else 1,
            version=version,
            run_id="",
            metrics=registry.metrics(version) if version else {},
            reason=reason,
            is_rollback=is_rollback,
            by=settings.promote.by or identity.user(),
            time=now(),
        )
        if registry.add(record):
            history.append(record)
            break
    announce(settings)
    return history[-1]
