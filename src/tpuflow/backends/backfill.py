"""Runs a pipeline once for each date of a range, here or on a platform."""

import contextlib
import datetime
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import tpuflow
from tpuflow.config import dates
from tpuflow.config.pipeline_kinds import kind_of
from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.preflight import checks
from tpuflow.preflight.dating import follows_date
from tpuflow.runs import stored_runs
from tpuflow.runs.recipe import FIXED_SECTIONS

MAX_DAYS = 3660
GOING = ("pending", "running", "cancelling")


class Night(NamedTuple):
    date: str
    run_id: str
    state: str = ""  # empty where there is no such run yet
    error: str = ""
    was_done: bool = False  # before this backfill


class Runner(Protocol):
    POLL_SECONDS: float

    def look(self, night: Night) -> Night: ...

    def start(self, night: Night) -> None: ...


def nights_of(settings: Settings, pipeline: str, first: str, last: str, prefix: str) -> list[Night]:
    """An id follows from the settings and the date, which is how a date is known to be done."""
    checks.check_settings(settings.for_pipeline(pipeline), pipeline)
    start, end = (
        dates.parse(key, it, settings.timezone) for key, it in (("--from", first), ("--to", last))
    )
    if not 0 <= (end - start).days < MAX_DAYS:
        raise InputError(
            f"--to: must be from 0 to {MAX_DAYS - 1:,} days after --from. Correct one."
        )
    if not follows_date(settings, pipeline) and not kind_of(pipeline).runs_command:
        raise InputError(
            "Nothing that this pipeline reads follows the date, so every run would be the same. "
            "Write {date} in its source, or set data.time."
        )
    decisive = settings.model_dump(
        mode="json",
        include={*FIXED_SECTIONS, "predict", "sweep", "command"},
        exclude_defaults=True,
        exclude={"data": {"drift"}},
    )
    prefix = prefix or f"{settings.name[:50]}-{pipeline}-{fingerprint(settings.name, decisive)[:6]}"
    checks.check_name("--run-id", f"{prefix}-{end}")
    days = (start + datetime.timedelta(n) for n in range((end - start).days + 1))
    return [Night(str(day), f"{prefix}-{day}") for day in days]


def backfill(nights: Sequence[Night], runner: Runner, parallel: int) -> list[Night]:
    """Oldest first. One that is going is waited for, and one that fails stops no other."""
    waiting, going, ended = list(reversed(nights)), list[Night](), list[Night]()

    def end(night: Night) -> None:
        ended.append(night)
        how = "was done already" if night.was_done else f"{night.state} {night.error}".strip()
        progress.note(progress.printable(f"{night.date} ({len(ended):,}/{len(nights):,}): {how}"))

    while waiting or going:
        if waiting and len(going) < parallel:
            night = runner.look(waiting.pop())
            if night.state == "succeeded":
                end(night._replace(was_done=True))
                continue
            if night.state not in GOING:
                progress.note(f"{night.date}: starting {night.run_id}")
                runner.start(night)
            going.append(night)
            continue
        time.sleep(runner.POLL_SECONDS)
        seen = list(map(runner.look, going))
        going = [night for night in seen if night.state in GOING]
        for night in (night for night in seen if night.state not in GOING):
            end(night)
    return sorted(ended)


class Here:
    """Each run is a `tpuflow run` of its own."""

    POLL_SECONDS = 0.5

    def __init__(
        self, settings: Settings, config: Path, pipeline: str, overrides: Sequence[str]
    ) -> None:
        self._settings, self._children = (
            settings,
            dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]](),
        )
        self._command = [sys.executable, "-P", "-m", "tpuflow", "run", str(config), "--json"]
        self._command += [f"--pipeline={pipeline}", *(f"--set={change}" for change in overrides)]

    def look(self, night: Night) -> Night:
        if night.run_id not in self._children:
            found = stored_runs.find(self._settings, night.run_id)
            return night._replace(state=found.state, error=found.error) if found else night
        child, printed = self._children[night.run_id]
        if child.poll() is None:
            return night._replace(state="running")
        del self._children[night.run_id]
        with printed:
            printed.seek(0)
            last = printed.read().strip().rpartition(b"\n")[2]
        if not child.returncode:
            return night._replace(state="succeeded", error="")
        error = f"It ended with status {child.returncode}."
        with contextlib.suppress(ValueError, KeyError):
            error = json.loads(last)["error"]
        return night._replace(state="failed", error=error)

    def start(self, night: Night) -> None:
        command = [*self._command, f"--run-id={night.run_id}", f"--date={night.date}"]
        printed = tempfile.TemporaryFile()  # noqa: SIM115, for `look` closes it
        # In a session of its own, so that it hears of a Ctrl-C once, and saves.
        child = subprocess.Popen(
            command, stdout=printed, stderr=subprocess.DEVNULL, start_new_session=True
        )
        self._children[night.run_id] = child, printed

    def stop(self) -> None:
        for child, _ in self._children.values():
            child.terminate()
        for child, _ in self._children.values():
            child.wait()


class OnPlatform:
    POLL_SECONDS = 10.0

    def __init__(self, client: "tpuflow.Client", pipeline: str) -> None:
        self._client, self._pipeline, self._ids = client, pipeline, dict[str, str]()

    def look(self, night: Night) -> Night:
        if not (found := self._client.find(self._ids.get(night.run_id, night.run_id))):
            return night._replace(state="")
        error = self._client.run(found.id).error if found.state == "failed" else ""
        return night._replace(state=found.state, error=error)

    def start(self, night: Night) -> None:
        run = self._client.submit(
            self._pipeline, night.run_id, date=night.date, skip_checks=bool(self._ids)
        )
        self._ids[night.run_id] = run.id
