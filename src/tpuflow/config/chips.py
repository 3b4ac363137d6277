"""One description of each chip: its size, its speed, and its names on each platform.

Figures are per chip, from the makers' documentation. GPU speeds are dense bfloat16. The
efficiencies are set by benchmarks/step_times.py.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Speed(NamedTuple):
    peak_tflops: int
    efficiency: float  # the share of that which large matmuls reach
    tile: int  # the side of its matrix unit
    memory_gb_per_s: int
    link_gb_per_s: int  # to its neighbours, all links and both directions together
    network_gbit_per_s: float  # to other slices, or for a GPU to other hosts
    watts: int


class OnVertex(NamedTuple):
    machine: str  # with `{chips}` for those of one host, or `{cpus}` for 12 times as many
    accelerator_type: str = ""
    largest_slice: int = 0  # of a TPU
    least_per_host: int = 1  # of a GPU
    # As of October 2026. Regions are added often, so one that is missing is a doubt and no refusal.
    regions: str = ""


@dataclass(frozen=True)
class Chip:
    name: str
    platform: Literal["cpu", "gpu", "tpu"]
    memory_gib: int
    speed: Speed
    gke_label: str = ""
    vertex: OnVertex | None = None
    usable_gib: float = 0  # of each device, as the TPU compiler states it
    devices: int = 1  # as JAX sees them
    cores: int = 1  # what the number in a TPU's name counts
    largest_slice: int = 0
    torus: int = 0  # dimensions of the interconnect
    most_per_host: int = 8
    pci_id: str = ""
    kinds: tuple[str, ...] = ()  # JAX's names for a TPU
    host_gb: int = 48  # its share of the host's memory. No host has less
    host_link_gb_per_s: int = 16  # in each direction


_FIRST_REGIONS = "us-central1 europe-west4 asia-east1"
_V5E_REGIONS = "us-central1 us-east1 us-west1 us-west4"
_V6E_REGIONS = (
    "us-central1 us-east1 us-east5 us-south1 europe-west4 asia-northeast1 southamerica-west1"
)
_CHIPS = (
    Chip("v2", "tpu", 16, Speed(46, 0.70, 128, 716, 496, 25, 221),
         vertex=OnVertex("cloud-tpu", "TPU_V2", 256, regions=_FIRST_REGIONS),
         usable_gib=7.48, devices=2, cores=2, largest_slice=256, torus=2, most_per_host=4,
         kinds=("TPU v2",)),
    Chip("v3", "tpu", 32, Speed(123, 0.70, 128, 900, 656, 25, 220), "tpu-v3-slice",
         OnVertex("cloud-tpu", "TPU_V3", 1024, regions=_FIRST_REGIONS), pci_id="0x0027",
         usable_gib=15.48, devices=2, cores=2, largest_slice=1024, torus=2, most_per_host=4,
         kinds=("TPU v3",)),
    Chip("v4", "tpu", 32, Speed(275, 0.705, 128, 1200, 600, 50, 170), "tpu-v4-podslice",
         usable_gib=30.75, cores=2, largest_slice=4096, torus=3, most_per_host=4, pci_id="0x005e",
         kinds=("TPU v4",), host_gb=100),
    Chip("v5e", "tpu", 16, Speed(197, 0.755, 128, 819, 400, 25, 66), "tpu-v5-lite-podslice",
         OnVertex("ct5lp-hightpu-{chips}t", largest_slice=256, regions=_V5E_REGIONS),
         usable_gib=15.75, largest_slice=256, torus=2, pci_id="0x0063",
         kinds=("TPU v5 lite", "TPU v5e")),
    Chip("v5p", "tpu", 95, Speed(459, 0.76, 128, 2765, 1200, 50, 331), "tpu-v5p-slice",
         usable_gib=95.73, cores=2, largest_slice=6144, torus=3, most_per_host=4, pci_id="0x0062",
         kinds=("TPU v5", "TPU v5p"), host_gb=112),
    Chip("v6e", "tpu", 32, Speed(918, 0.60, 256, 1638, 800, 100, 153), "tpu-v6e-slice",
         OnVertex("ct6e-standard-{chips}t", largest_slice=256, regions=_V6E_REGIONS),
         usable_gib=31.24, largest_slice=256, torus=2, pci_id="0x006f",
         kinds=("TPU v6 lite", "TPU v6e"), host_gb=176, host_link_gb_per_s=32),
    Chip("tpu7x", "tpu", 192, Speed(2307, 0.60, 256, 7380, 1200, 100, 1000), "tpu7x",
         OnVertex("tpu7x-standard-{chips}t", largest_slice=1024, regions="us-central1"),
         usable_gib=94.74, devices=2, cores=2, largest_slice=9216, torus=3, most_per_host=4,
         pci_id="0x0076", kinds=("TPU7x",), host_gb=240),
    Chip("l4", "gpu", 24, Speed(121, 0.55, 16, 300, 32, 12.5, 72), "nvidia-l4",
         OnVertex("g2-standard-{cpus}", "NVIDIA_L4")),
    Chip("a100", "gpu", 40, Speed(312, 0.70, 16, 1555, 600, 12.5, 400), "nvidia-tesla-a100",
         OnVertex("a2-highgpu-{chips}g", "NVIDIA_TESLA_A100")),
    Chip("a100-80gb", "gpu", 80, Speed(312, 0.70, 16, 2039, 600, 12.5, 400), "nvidia-a100-80gb",
         OnVertex("a2-ultragpu-{chips}g", "NVIDIA_A100_80GB")),
    Chip("h100", "gpu", 80, Speed(989, 0.60, 16, 3350, 900, 100, 700), "nvidia-h100-80gb",
         OnVertex("a3-highgpu-{chips}g", "NVIDIA_H100_80GB")),
    Chip("h200", "gpu", 141, Speed(989, 0.60, 16, 4800, 900, 400, 700), "nvidia-h200-141gb",
         OnVertex("a3-ultragpu-{chips}g", "NVIDIA_H200_141GB", least_per_host=8)),
    Chip("b200", "gpu", 180, Speed(2250, 0.55, 16, 8000, 1800, 400, 1000), "nvidia-b200",
         OnVertex("a4-highgpu-{chips}g", "NVIDIA_B200", least_per_host=8)),
    Chip("cpu", "cpu", 0, Speed(0, 0.80, 8, 0, 20, 80, 0)),
)  # fmt: skip
CHIPS = {chip.name: chip for chip in _CHIPS}
