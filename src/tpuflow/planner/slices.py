"""Looks through the sizes of each chip for those that take a job, by the analytic estimate."""

from collections.abc import Iterable, Iterator, Mapping

from tpuflow.config import availability, hardware
from tpuflow.config.chips import Chip
from tpuflow.config.settings import Settings
from tpuflow.planner import capacity, search
from tpuflow.planner.estimate import cautious
from tpuflow.planner.search import Selection
from tpuflow.planner.workload import Workload


def deadline(settings: Settings) -> float:
    return settings.deadline_hours or settings.launch.max_hours


def on_each_size(
    settings: Settings, workload: Workload, chip: Chip, target: str
) -> Iterator[Selection]:
    """Smallest first, of those that the target offers and that could hold the state."""
    dense = workload.trained_bytes + workload.frozen_bytes
    for name in hardware.sizes(chip):
        sized = availability.moved(settings, name)
        slice_ = sized.hardware
        state = dense * slice_.slices + workload.table_bytes
        holds = state < capacity.room(slice_) * slice_.devices
        is_possible = holds and not availability.obstacle(sized, target)
        if is_possible and (found := search.estimate(sized, workload)):
            yield found


def best_size(
    settings: Settings, workload: Workload, chip: Chip, target: str, too_few: int = 0
) -> Selection | None:
    """The cheapest that meets the deadline, or if none does, the fastest."""
    found: list[Selection] = []
    for selection in filter(search.is_comfortable, on_each_size(settings, workload, chip, target)):
        if selection.settings.hardware.chips > too_few:
            found.append(selection)
        if len(found) > 2 and preference(found[-3]) < min(map(preference, found[-2:])):
            break  # larger ones would only waste more
    return min(found, key=preference, default=None)


def best_of_each(
    settings: Settings,
    workload: Workload,
    chips: Iterable[Chip],
    target: str,
    too_few: Mapping[str, int] = {},
) -> list[Selection]:
    """`too_few` has, by a chip's name, the largest number of them that is known not to do."""
    found = (best_size(settings, workload, c, target, too_few.get(c.name, 0)) for c in chips)
    return list(filter(None, found))


def preference(selection: Selection) -> tuple[float, float]:
    """In time first, and then cheap, both by the cautious figures."""
    hours, cost = cautious(selection)
    return max(hours, deadline(selection.settings)), cost
