"""Finds which columns of a log describe the user, and which the item."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tpuflow.core.mixing import permutation
from tpuflow.data import hashing
from tpuflow.data.formats.contract import Batch
from tpuflow.data.sources.contract import Divided, Records, Request
from tpuflow.data.table.cells import cells_of
from tpuflow.data.table.survey import Survey

PLACES, BATCHES = 8, 2
LEAST_PAIRS, AGREEMENT = 20, 0.8  # Cohen's kappa, between rows of one id


def sides_of(
    request: Request, divided: Divided, survey: Survey, ids: Sequence[str], others: Sequence[str]
) -> dict[str, str]:
    """Return, for each of `others` that stays the same for one of `ids`, which that is."""
    hashes = _sampled(request, divided, [*ids, *others]) if others else {}
    agreements, counts = defaultdict[str, dict[str, float]](dict), {}
    for side in ids if hashes else ():
        # In no order of time, in which a user's next row also has the same day and device.
        order = permutation(len(hashes[side]))
        order = order[np.argsort(hashes[side][order], kind="stable")]
        are_pair = np.diff(hashes[side][order]) == 0
        counts[side] = len(order) - are_pair.sum()
        for name in others if are_pair.sum() >= LEAST_PAIRS else ():
            shares = np.unique(hashes[name], return_counts=True)[1] / len(order)
            is_id = survey.columns[name].kind == "categories" and len(shares) > counts[side] * 0.8
            if len(shares) > 1 and not is_id:
                agree, chance = (
                    (np.diff(hashes[name][order]) == 0)[are_pair].mean(),
                    shares @ shares,
                )
                agreements[name][side] = (agree - chance) / (1 - chance)
    best = {name: max(it, key=it.__getitem__) for name, it in agreements.items()}
    return {name: side for name, side in best.items() if agreements[name][side] >= AGREEMENT}


def _sampled(request: Request, divided: Divided, names: Sequence[str]) -> dict[str, np.ndarray]:
    def first(records: Records) -> Iterator[Batch]:
        return itertools.islice(records.batches, BATCHES)

    parts = divided.get("train") or [part for each in divided.values() for part in each]
    every, found = (
        [each for part in parts for each in part],
        defaultdict[str, list[np.ndarray]](list),
    )
    for input_split in every[:: -(-len(every) // PLACES)]:
        for batch in (it for it in input_split.read(request, first) if isinstance(it, Batch)):
            cells, nothing = cells_of(batch), np.zeros(len(batch), np.uint64)
            for name in names:
                is_there = name in cells
                found[name].append(
                    hashing.of_values(cells[name].categories) if is_there else nothing
                )
    return {name: np.concatenate(each) for name, each in found.items()}
