"""The files that each model has predicted, for `predict.incremental`."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tpuflow.config import sources
from tpuflow.core import storage
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.data.prediction_rows import question
from tpuflow.inference import units
from tpuflow.runs import listing, reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.lock import awaited_lock
from tpuflow.runs.registry import Model


class Entry(Manifest):
    """Written before a run predicts. It counts once those predictions are complete."""

    FORMAT = "ledger"

    subject: str
    is_settled: bool = False  # so that it counts even after they have been taken away
    files: tuple[tuple[str, str], ...]  # the path and digest of those that were new to it


def seen_files(run: Run, model: Model) -> str:
    """Return a listing of those of the source's files that other runs have predicted."""
    if not run.settings.predict.incremental:
        return ""

    def files_of(name: str) -> tuple[tuple[str, str], ...]:
        entry = Entry.read(_uri(run, model, name))
        if entry.is_settled:
            return entry.files
        folder = run.layout.predictions(name.removesuffix(".json"))
        done = reuse.find(units.PredictionPlan, storage.join(folder, units.DONE_FILE))
        return entry.files if done and done.subject == entry.subject else ()

    def is_entry(name: str) -> bool:
        is_own = name == _own(run) and not run.is_rehearsal
        return name.endswith(".json") and name[0] != "." and not is_own

    with ThreadPoolExecutor(16) as pool:
        names = filter(is_entry, storage.children(_uri(run, model)))
        seen = set().union(*pool.map(files_of, names))
    files = listing.read_listing(run.layout, run.predict_snapshot)
    return listing.store_listing(run.layout, [f for f in files if _key(f) in seen], "seen")


@contextlib.contextmanager
def taking_turns(run: Run, model: Model) -> Iterator[None]:
    """Of two runs at once, the second waits, and then finds that the first has taken the files."""
    with contextlib.ExitStack() as stack:
        if run.settings.predict.incremental and not run.is_rehearsal:
            stack.enter_context(awaited_lock(run, _uri(run, model), "predicts from this source"))
        yield


def record(run: Run, model: Model, seen: str, subject: str, is_settled: bool) -> None:
    if not seen or run.is_rehearsal:
        return
    known = {file[:2] for file in listing.read_listing(run.layout, seen)}
    files = listing.read_listing(run.layout, run.predict_snapshot)
    if new := tuple(_key(file) for file in files if file.digest and file[:2] not in known):
        entry = Entry(subject=subject, is_settled=is_settled, files=new)
        entry.write(_uri(run, model, _own(run)))


def _own(run: Run) -> str:
    return f"{run.run_id}{run.edition}.json"


def _key(file: listing.Listed) -> tuple[str, str]:
    return listing.as_text(file.path), file.digest


def _uri(run: Run, model: Model, *path: str) -> str:
    predict = run.settings.predict
    # The paths of a list's files start at its common folder, whichever days it holds tonight.
    places = sources.entries(predict.source)
    source = sources.common_folder(places) if places[1:] else predict.source
    name = fingerprint(model.identity, source, predict.split, question(predict))
    return run.layout.ledger(name, *path)
