"""Promotions, rollbacks and retirements and deployments that a person orders."""

from collections.abc import Callable
from typing import Any

from tpuflow.checkpoints.catalogue import model_damage
from tpuflow.components.promote.work import announce
from tpuflow.config.settings import Settings
from tpuflow.core import identity
from tpuflow.core.errors import InputError
from tpuflow.preflight import deployment
from tpuflow.preflight.checks import check_given
from tpuflow.runs.registry import Promotion, Registry, now, open_model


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


def deploy(settings: Settings) -> Promotion:
    """Pass the last promotion on again, with today's settings and image."""
    last = _deployable(settings)
    announce(settings, refresh=True)
    return last


def manifest(settings: Settings) -> dict[str, Any]:
    """What `deploy` would send. This contacts no platform."""
    from tpuflow.launch.deployment import describe

    if not (version := _deployable(settings).version):
        raise InputError(f"The champion of {settings.name} was retired. Promote a version.")
    return describe(settings, version)


def _deployable(settings: Settings) -> Promotion:
    if not settings.deploy.to and not settings.vertex.model_id:
        raise InputError("deploy.to: is needed. Set it to kserve or vertex.")
    if not (last := Registry.of(settings).last_promotion()):
        raise InputError(f"{settings.name} has no champion to deploy. Train or promote one first.")
    _check_deployment(settings, last.version)
    return last


def _check_deployment(settings: Settings, version: str) -> None:
    if settings.deploy.to and version:
        check_given(settings, trains=False)
        deployment.check_given(settings)
        deployment.check_place(settings)
        spec = open_model(Registry.of(settings).uri(version)).spec
        deployment.check_server(settings, spec.name, spec.task)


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
        _check_deployment(settings, version)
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
