"""Finds the old runs of one name, and the prepared data that no other run has claimed."""

import collections
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeVar

from tpuflow.core import ownership, storage
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import DamagedManifest
from tpuflow.core.ownership import Owned
from tpuflow.core.progress import Progress
from tpuflow.core.storage.base import File
from tpuflow.runs import listing, reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.claims import ACTIVITY_FILE, CLAIMS_FOLDER, Activity
from tpuflow.runs.dataset import Dataset, dataset_uri
from tpuflow.runs.job import PROGRESS_FILE
from tpuflow.runs.lock import is_held
from tpuflow.runs.progress_watchdog import ProgressRecord
from tpuflow.runs.registry import ModelManifest, Registry
from tpuflow.runs.sweep_space import sweep_of, trial_stem

DAY = 24 * 3600
LIVE_DAYS = 3  # since an unfinished run was last active. Between its steps, it holds no lock
Kind = Literal["run", "unfinished run", "dataset", "shards", "input", "base", "listings"]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Listings(Owned):
    """This folder has no record of its own, so each file must show that it is tpuflow's."""

    def files(self, folder: str = "") -> list[File]:
        def is_ours(uri: str) -> bool:
            return listing.is_listing(uri) if uri.endswith(".parquet") else ownership.is_record(uri)

        return [f for f in super().files(folder) if is_ours(storage.join(self.uri, f.path))]


class Unused(NamedTuple):
    kind: Kind
    folder: Owned
    bytes: int = 0

    @property
    def uri(self) -> str:
        return self.folder.uri


class Inventory(NamedTuple):
    unused: list[Unused]  # in the order to remove them: what is named comes after what names it
    kept: dict[str, str]  # what might have been expected to go, with the reason


class _Seen(NamedTuple):
    run_id: str
    run: Run | None
    idle_days: float
    is_finished: bool
    datasets: list[str]

    @property
    def family(self) -> str:
        """A sweep and its trials go or stay together."""
        is_trial = self.run and self.run.kind.is_trial
        return trial_stem(sweep_of(self.run_id) if is_trial else self.run_id)


def survey(registry: Registry, days: float) -> Inventory:
    layout, families = registry.layout, collections.defaultdict[str, list[_Seen]](list)
    for seen in _each("looking at runs", lambda name: _see(layout, name), _names(layout.runs())):
        families[seen.family].append(seen)
    old, kept, claimed, awaited = list[Unused](), {}, set[str](), set[str]()
    champions, is_any_live = _champions_run(registry), False
    for name, members in families.items():
        is_finished = all(m.is_finished for m in members if not m.run or not m.run.kind.is_trial)
        idle_days = min(member.idle_days for member in members)
        is_own = all(m.run and m.run.settings.name == registry.name for m in members)
        is_due = is_own and idle_days >= days
        is_live = not is_finished and idle_days < LIVE_DAYS
        if why := is_due and _protection(layout, members, champions, is_live):
            kept[f"the run {name}"] = why
        if is_due and not why:
            kind: Kind = "run" if is_finished else "unfinished run"
            old += [
                Unused(kind, Owned(ownership.RUN, layout.run(member.run_id))) for member in members
            ]
            continue
        datasets = {dataset for member in members for dataset in member.datasets}
        claimed |= datasets
        awaited |= datasets if is_live else set()
        is_any_live |= is_live
    # A dataset that a run has named is tpuflow's, even if it was refused and has no manifest.
    named = {name for members in families.values() for seen in members for name in seen.datasets}
    old += [
        Unused("dataset", Owned(ownership.DATASET, layout.dataset(name), name in named))
        for name in _digests(layout.datasets())
        if name not in claimed
    ]
    copies = set(_digests(layout.inputs()))
    old += [
        Unused("input", Owned(ownership.INPUT, layout.inputs(n))) for n in sorted(copies - claimed)
    ]
    bases = set(_digests(layout.bases()))
    old += [
        Unused("base", Owned(ownership.BASE, layout.bases(name), name in named))
        for name in sorted(bases - claimed)
    ]
    claimed, awaited = claimed - copies - bases, awaited - copies - bases
    shards = dict(_each("looking at datasets", lambda n: (n, _shards_of(layout, n)), claimed))
    if any(shards[name] is None for name in awaited):
        kept["all shards"] = "a run that may be live is preparing data, and may need any of them"
    else:
        needed = set().union(*filter(None, shards.values()))
        spare = (name for name in _digests(layout.shards()) if name not in needed)
        old += [Unused("shards", Owned(ownership.SHARDS, layout.shards(name))) for name in spare]
    if old and not is_any_live:
        old.append(Unused("listings", Listings(ownership.LISTINGS, layout.findings(), True)))
    return Inventory([found for found in _each("measuring", _measured, old) if found], kept)


def _protection(layout: Layout, members: list[_Seen], champions_run: str, is_live: bool) -> str:
    runs = [member.run for member in members if member.run]
    if is_live or any(is_held(layout, run.run_id) for run in runs):
        return "it may be live"
    if any(run.run_id == champions_run for run in runs):
        return "it trained the champion"
    return "it holds a command's output" if any(run.kind.runs_command for run in runs) else ""


def _see(layout: Layout, run_id: str) -> _Seen:
    """A run that cannot be read is no name's, and so stays. One of a newer format stops it all."""
    datasets = _digests(layout.run(run_id, CLAIMS_FOLDER))
    try:
        run = Run.find(layout.run(run_id, "run.json"))
        activity = Activity.find(layout.run(run_id, ACTIVITY_FILE))
        jobs = _names(layout.run(run_id, "jobs"))
        records = [
            ProgressRecord.find(layout.run(run_id, "jobs", job, PROGRESS_FILE)) for job in jobs
        ]
    except (DamagedManifest, NotADirectoryError):
        run = activity = None
    if not activity and not Owned(ownership.RUN, layout.run(run_id)).is_ours():
        return _Seen(run_id, None, LIVE_DAYS, True, [])
    if not activity:
        return _Seen(run_id, None, LIVE_DAYS, False, datasets)
    latest = max(sign.time for sign in (activity, *records) if sign)
    return _Seen(run_id, run, max(0, time.time() - latest) / DAY, activity.is_finished, datasets)


def _champions_run(registry: Registry) -> str:
    champion = registry.champion()
    return ModelManifest.of(registry.uri(champion.version)).run_id if champion else ""


def _shards_of(layout: Layout, name: str) -> set[str] | None:
    dataset = reuse.find(Dataset, dataset_uri(layout, name))
    return dataset.shard_folders() if dataset else None


def _measured(unused: Unused) -> Unused | None:
    """Nothing, for what is not tpuflow's."""
    files = unused.folder.files() if unused.folder.is_ours() else []
    return unused._replace(bytes=sum(file.size for file in files)) if files else None


def _digests(folder: str) -> list[str]:
    return [name for name in storage.children(folder) if re.fullmatch(ownership.DIGEST, name)]


def _names(folder: str) -> list[str]:
    return [name for name in storage.children(folder) if name[0] != "."]


def _each(label: str, look: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    meter, results = Progress(label, len(listed := list(items))), []
    with ThreadPoolExecutor(16) as pool:
        for result in pool.map(look, listed):
            results.append(result)
            meter.advance()
    return results
