"""Spreads the parts that are missing over this machine's cores."""

import threading
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool

import joblib

from tpuflow.core import lifeline, progress, storage
from tpuflow.core.storage import memory
from tpuflow.data.shards import Assignment, prepare_part

PROCESS_BYTES = 16 * 2**20  # below this, starting processes takes longer than they save
NATIVE_THREADS = 3  # that one GIL keeps busy, where Arrow or the tokenizer does most of the work
MAX_PROCESSES = 16  # each holds a few hundred megabytes, and a pod may see all of its node's cores


def missing(assignments: Sequence[Assignment]) -> list[Assignment]:
    if not assignments:
        return []
    begun = set(storage.children(assignments[0].request.layout.shards()))
    calls = (joblib.delayed(lambda a: a.name in begun and a.is_done())(a) for a in assignments)
    are_done = joblib.Parallel(16 if len(assignments) > 16 else 1, "threading")(calls)
    return [found for found, is_done in zip(assignments, are_done, strict=True) if not is_done]


def prepare_parts(assignments: Sequence[Assignment]) -> None:
    cores = max(1, min(joblib.cpu_count(), MAX_PROCESSES, len(assignments)))
    is_large = sum(found.part.size for found in assignments) > PROCESS_BYTES
    kinds = {found.part.native for found in assignments}
    threads = 1 if "" in kinds else NATIVE_THREADS
    is_shared = is_large and not memory.holds(assignments[0].uri())  # with other processes
    while cores > threads and is_shared:
        try:
            return _in_processes(assignments, cores)
        except BrokenProcessPool:
            cores, assignments = cores // 2, missing(assignments)
            progress.note(f"A process was killed, perhaps for memory. Going on with {cores}")
    meter, lock = progress.Progress("preparing rows", 0), threading.Lock()

    def advance(rows: int) -> None:
        with lock:
            meter.advance(rows)

    # A second part would only add its memory, where one keeps every core busy.
    joblib.Parallel(1 if kinds == {"all cores"} else cores, "threading")(
        joblib.delayed(prepare_part)(a, advance) for a in assignments
    )


def _in_processes(assignments: Sequence[Assignment], cores: int) -> None:
    meter = progress.Progress("preparing parts", len(assignments))
    with joblib.parallel_config("loky", initializer=lifeline.follow, idle_worker_timeout=2):
        pool = joblib.Parallel(cores, return_as="generator_unordered", batch_size=1)
        for _ in pool(joblib.delayed(prepare_part)(found, _ignore) for found in assignments):
            meter.advance()


def _ignore(rows: int) -> None:
    pass
