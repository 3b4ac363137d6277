"""Keeps the version that is served: one that is named, or whichever is the champion."""

import gc
import math
import posixpath
import time

from tpuflow.config import locations
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.failure import Failure
from tpuflow.core.layout import Layout
from tpuflow.runs.registry import Registry, last_promotion_in
from tpuflow.serving.metrics import Metrics
from tpuflow.serving.refusal import Refusal
from tpuflow.serving.resident import Place
from tpuflow.serving.version import Version

POLL_SECONDS, RETRY_SECONDS = 2, 60
_NO_FAILURE = "", -math.inf


class Follower:
    """The next version is loaded and compiled beside the last, which answers meanwhile."""

    def __init__(self, place: Place, metrics: Metrics) -> None:
        self._changes, self._metrics, self._failed = place.changes, metrics, _NO_FAILURE
        self._uri, self.models = _first(place)
        self._version: Version | None = None
        self._serve(self._uri)

    def version(self) -> Version:
        if not (version := self._version):
            raise Refusal(503, "The champion has been retired. Promote a version, or roll back.")
        return version

    @property
    def name(self) -> str:
        return version.name if (version := self._version) else ""

    def follow(self) -> None:
        uri = self.models
        try:
            last = last_promotion_in(self.models)
            uri = last.version and f"{self.models}/{last.version}" if last else self._uri
            failed, when = self._failed
            if uri != self._uri and (uri != failed or time.monotonic() > when + RETRY_SECONDS):
                self._serve(uri)
                self._failed = _NO_FAILURE
        except Exception as error:  # a user's model may raise anything, and the last one goes on
            self._metrics.load_failures.inc()
            if uri != self._failed[0]:
                why = Failure.of(error).message
                progress.note(f"Cannot load {uri}, so {self.name or 'nothing'} stays: {why}")
            self._failed = uri, time.monotonic()

    def _serve(self, uri: str) -> None:
        if uri:
            progress.note(f"Loading {uri}")
        self._version, self._uri = Version(uri, self._changes) if uri else None, uri
        self._metrics.serves(self.name)
        progress.take_warnings()  # which are in the log, and no summary is to hold
        progress.note(f"Serving {self.name}" if uri else "The champion has been retired")
        gc.collect()  # the last version's programs and weights are in cycles


def _first(place: Place) -> tuple[str, str]:
    """Return the model to begin with, and the folder whose promotions are followed, if any."""
    if place.settings and place.wanted == "champion":
        return place.located(), Registry.of(place.settings).uri()
    if place.wanted.startswith(locations.HUB) or not locations.looks_like_path(place.wanted):
        return place.located(), ""
    uri = Registry(Layout(""), "").locate(place.wanted, "CONFIG")
    return (place.located(), "") if uri == place.wanted else (uri, place.wanted)


def pinned(place: Place, model: str) -> Place:
    """Apply `--model`, which for a folder of models names one of its versions."""
    if place.settings or locations.looks_like_path(model) or model.startswith(locations.HUB):
        return place._replace(wanted=model)
    if not last_promotion_in(place.wanted):
        raise InputError("--model: CONFIG is one model's folder, and has no versions. Remove it.")
    return (
        place._replace(wanted=posixpath.join(place.wanted, model)) if model != "champion" else place
    )
