"""The trials that `sweep.space` asks for. They follow from the settings alone."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from tpuflow.config.settings import MAX_TRIALS, Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.config.yaml_text import typed
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record
from tpuflow.core.validation import validate
from tpuflow.models.catalogue import MODELS

Changes = dict[str, Any]
# Other settings would change the rows or the metric that trials are compared on.
SECTIONS = ("model", "train", "checkpoint", "launch", "accelerator")
DATA_KEYS = ("input", "ignore", "categories", "image_size", "length")
DEFAULT_DRAWS = 10


class Range(Record):
    min: Annotated[int | float, BeforeValidator(typed)]
    max: Annotated[int | float, BeforeValidator(typed)]
    log: bool = False

    def at(self, share: float) -> int | float:
        is_whole = isinstance(self.min, int) and isinstance(self.max, int) and self.max > 1
        low, high = self.min, self.max + is_whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return math.floor(value) if is_whole else float(f"{value:.4g}")


def trials(settings: Settings) -> list[Changes]:
    """The whole grid, or else as many different draws as `sweep.trials` says."""
    axes, wanted = (
        dict(sorted(dict(_axes(settings.sweep.space, "")).items())),
        settings.sweep.trials,
    )
    if not axes:
        raise InputError("sweep.space: is needed, as in {train.learning_rate: [0.001, 0.003]}.")
    for key, axis in axes.items():
        _check_key(settings, key, _value(axis, 0))
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    size = math.prod(map(len, lists)) if len(lists) == len(axes) else math.inf
    if size <= (wanted or MAX_TRIALS):
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*lists)]
    if not wanted and size < math.inf:
        raise InputError(
            f"sweep.space: makes {size:,} trials, and the limit is {MAX_TRIALS}. Set sweep.trials "
            "to draw some of them."
        )
    drawn: dict[str, Changes] = {}
    for draw in range(100 * (wanted := wanted or DEFAULT_DRAWS)):
        changes = {k: _value(a, _share(settings.train.seed, draw, k)) for k, a in axes.items()}
        if drawn.setdefault(repr(changes), changes) and len(drawn) == wanted:
            break
    return list(drawn.values())


def applied(settings: Settings, changes: Changes) -> Settings:
    return settings_from(settings.model_dump(), changes.items())


def with_a_model(settings: Settings) -> Settings:
    """Where only the trials name a model, the first says what kind of data to prepare."""
    if settings.model.name or settings.model.init_from:
        return settings
    drawn = trials(settings)
    first = next((changes for changes in drawn if changes.get("model.name") in MODELS), drawn[0])
    return applied(settings, {k: first[k] for k in ("model.name", "model.init_from") if k in first})


def _axes(space: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, list[Any] | Range]]:
    for name, value in space.items():  # so that an override, which comes later, wins
        key = prefix + name
        if isinstance(value, dict) and value.keys() & {"min", "max"}:
            span = validate(Range, value, f"sweep.space.{key}.")
            if span.min > span.max or (span.log and span.min <= 0):
                raise InputError(
                    f"sweep.space.{key}: min must lie below max, and with log above 0."
                )
            yield key, span
        elif isinstance(value, dict):
            yield from _axes(value, f"{key}.")
        elif isinstance(value, list) and value:
            yield key, typed(value)
        else:
            raise InputError(
                f"sweep.space.{key}: should be a list such as [1, 2], or a range such as "
                "{min: 1e-4, max: 1e-2, log: true}."
            )


def _check_key(settings: Settings, key: str, value: Any) -> None:
    try:
        applied(settings, {key: value})
    except InputError as error:
        if "unknown setting" in str(error):
            raise InputError(f"sweep.space.{error}") from None
    if key.split(".")[0] not in SECTIONS and key not in (f"data.{name}" for name in DATA_KEYS):
        raise InputError(
            f"sweep.space.{key}: trials that differ in it could not be compared. Run a sweep for "
            "each value."
        )


def _value(axis: list[Any] | Range, share: float) -> Any:
    return axis[int(share * len(axis))] if isinstance(axis, list) else axis.at(share)


def _share(*key: object) -> float:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:6]) / 2**48


def trial_stem(sweep_id: str) -> str:
    """What the ids of its trials start with, which leaves room for their numbers."""
    return sweep_id[:90]


def trial_id(sweep_id: str, number: int) -> str:
    return f"{trial_stem(sweep_id)}-trial{number}"


def sweep_of(trial: str) -> str:
    """The reverse of `trial_id`, as far as the stem holds it."""
    return trial.rpartition("-trial")[0]
