"""The hardware catalogue: one name gives chips, hosts, topology, memory and peak speed."""

import dataclasses
import functools
import itertools
import math
import re
from dataclasses import dataclass

from tpuflow.config.chips import CHIPS, Chip
from tpuflow.core.errors import InputError, suggest

MAX_CPU_DEVICES = 1024
MAX_GPUS = 4096
MAX_SLICES = 256
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}
_NAME = re.compile(r"(?:([0-9]{1,6})x)?([a-z][a-z0-9-]*?)-([0-9]{1,6})(?:x([0-9]{1,6}))?")


@dataclass(frozen=True)
class Accelerator:
    name: str
    chip: Chip
    chips: int  # of all slices together, as are hosts
    hosts: int
    topology: str = ""  # of one slice
    slices: int = 1

    @property
    def platform(self) -> str:
        return self.chip.platform

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts

    @property
    def devices_per_host(self) -> int:
        return self.devices // self.hosts

    @property
    def bytes_per_device(self) -> int:
        return self.chip.memory_gib * 2**30 // self.chip.devices

    @property
    def peak_tflops(self) -> int:
        return self.chip.speed.peak_tflops * self.chips


@functools.cache
def topologies(chip: Chip) -> dict[int, tuple[int, ...]]:
    """Return the usual topology for each number of chips that a TPU comes in."""
    shapes: list[tuple[int, ...]]
    if chip.torus == 3:
        cubes = itertools.combinations_with_replacement(range(4, 257, 4), 3)
        shapes = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), *cubes]
    else:
        shapes = [(2, 2), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16), (16, 32), (32, 32)]
        shapes += [(1, 1), (2, 4)] if chip.most_per_host == 8 else []
    # The last of equal size wins: the most compact, which has the shortest paths.
    offered = [shape for shape in shapes if math.prod(shape) <= chip.largest_slice]
    offered.sort(key=lambda shape: (math.prod(shape), -sum(shape)))
    return {math.prod(shape): shape for shape in offered}


def tpu_names() -> list[str]:
    tpus = [chip for chip in CHIPS.values() if chip.platform == "tpu"]
    return [f"{chip.name}-{count * chip.cores}" for chip in tpus for count in topologies(chip)]


def left_open(name: str) -> tuple[Chip, ...]:
    """Return the chips that `auto` or `v5e-auto` leaves to choose from, and for a slice none."""
    kind, _, size = name.strip().lower().rpartition("-")
    if size != "auto":
        return ()
    rented = {chip.name: chip for chip in CHIPS.values() if chip.platform != "cpu"}
    if kind and (kind := _ALIASES.get(kind, kind)) not in rented:
        choices = ["auto", *(f"{chip}-auto" for chip in rented)]
        raise InputError(f"accelerator: {name!r:.80} is unknown. {suggest(name, choices)}")
    return (rented[kind],) if kind else tuple(rented.values())


def sizes(chip: Chip) -> list[str]:
    """Name the usual sizes of a chip, smallest first: those that double, and then more slices."""
    if chip.platform == "gpu":
        return [f"{chip.name}-{2**n}" for n in range(MAX_GPUS.bit_length())]
    counts = sorted(count for count in topologies(chip) if count.bit_count() == 1)
    names = [f"{chip.name}-{count * chip.cores}" for count in counts]
    return names + [f"{slices}x{names[-1]}" for slices in (2, 4, 8, 16)]


def accelerator(name: str, chips_per_host: int | None = None) -> Accelerator:
    """Look up a name such as `v5e-16`, `2xv5p-128` (two slices), `h100-8` or `cpu-2x4`.

    A TPU of eight chips comes as one host or as two, and `chips_per_host` chooses.
    """
    found = _look_up(name)
    if found.platform == "tpu" and found.chips_per_host == 8 and chips_per_host == 4:
        return dataclasses.replace(found, hosts=2 * found.hosts)
    return found


def _look_up(name: str) -> Accelerator:
    if left_open(name):
        raise InputError(f"accelerator: {name} is for training alone. Name one, such as v5e-8.")
    match = _NAME.fullmatch(name.strip().lower())
    chip = match and CHIPS.get(_ALIASES.get(match[2], match[2]))
    if not match or not chip or (match[4] and chip.platform != "cpu"):
        examples = ["cpu-1", "cpu-8", "cpu-2x4", "l4-1", "a100-8", "h100-8", "h200-8", "b200-8"]
        examples += ["v2-8", "v3-8", "v4-8", "v5e-8", "v5e-16", "v5p-8", "v6e-8", "tpu7x-8", "auto"]
        raise InputError(f"accelerator: {name!r} is unknown. {suggest(name, examples)}")
    count = int(match[3])
    if chip.platform == "tpu":
        return _tpu(chip, count, slices=int(match[1] or 1))
    if match[1]:
        raise InputError(f"accelerator: only TPUs come in slices. Remove '{match[1]}x'.")
    if chip.platform == "gpu":
        return _gpu(chip, count)
    hosts, each = (count, int(match[4])) if match[4] else (1, count)
    if not 0 < hosts * each <= MAX_CPU_DEVICES:
        raise InputError(f"accelerator: {name!r} must have 1 to {MAX_CPU_DEVICES} devices.")
    return Accelerator(
        f"cpu-{hosts}x{each}" if hosts > 1 else f"cpu-{each}", chip, hosts * each, hosts
    )


def _tpu(chip: Chip, cores: int, slices: int) -> Accelerator:
    shapes = {chips * chip.cores: shape for chips, shape in topologies(chip).items()}
    name = f"{chip.name}-{cores}"
    if cores not in shapes:
        nearest = sorted(sorted(shapes, key=lambda size: abs(size - cores))[:2])
        names = " or ".join(f"{chip.name}-{size}" for size in nearest)
        raise InputError(f"accelerator: there is no {name}. Use {names}.")
    chips = cores // chip.cores
    hosts = 1 if chips <= chip.most_per_host else chips // 4
    if not 0 < slices <= MAX_SLICES:
        raise InputError(f"accelerator: {slices}x{name} must have 1 to {MAX_SLICES} slices.")
    if slices > 1 and hosts == 1:
        raise InputError(
            f"accelerator: {name} is one host, and only slices of several hosts can be joined. "
            "Use one larger slice."
        )
    topology = "x".join(map(str, shapes[cores]))
    name = f"{slices}x{name}" if slices > 1 else name
    return Accelerator(name, chip, chips * slices, hosts * slices, topology, slices)


def _gpu(chip: Chip, count: int) -> Accelerator:
    name = f"{chip.name}-{count}"
    if count not in (1, 2, 4) and (count % 8 or not 0 < count <= MAX_GPUS):
        raise InputError(
            f"accelerator: there is no {name}. Use 1, 2 or 4 GPUs, or a multiple of 8 up to "
            f"{MAX_GPUS}."
        )
    return Accelerator(name, chip, count, hosts=max(1, count // 8))
