"""Promotions and rollbacks that a person orders."""

from collections.abc import Callable

from tpuflow.checkpoints.catalogue import model_damage
from tpuflow.components.promote.work import announce
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.runs.registry import Promotion, Registry


def promote_version(settings: Settings, version: str) -> Promotion:
    if "/" in version or version == "champion":
        raise InputError("VERSION: must be one that `tpuflow models list` shows.")
    _check_whole(Registry.of(settings).locate(version, "VERSION"))
    return _record(settings, lambda _: version, "promoted by hand", is_rollback=False)


def roll_back(settings: Settings) -> Promotion:
    """Each further rollback goes further back."""

    def previous(history: list[Promotion]) -> str:
        line: list[str] = []
        for promotion in history:
            line = line[:-1] if promotion.is_rollback else [*line, promotion.version]
        if len(line) < 2:
            raise InputError(f"{settings.name} has no earlier champion. Promote a version instead.")
        _check_whole(Registry.of(settings).uri(line[-2]))
        return line[-2]

    return _record(settings, previous, "rolled back by hand", is_rollback=True)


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
            metrics=registry.metrics(version),
            reason=reason,
            is_rollback=is_rollback,
        )
        if registry.add(record):
            history.append(record)
            break
    announce(settings)
    return history[-1]
