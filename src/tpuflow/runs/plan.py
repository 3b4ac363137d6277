"""A plan, as `tpuflow plan --json` prints it and as later steps read it."""

from typing import Literal

from pydantic import JsonValue

from tpuflow.core.manifests import Manifest, Record

OVERHEAD_HOURS = 0.25  # to start, compile, validate and save: counted at the high end alone
Bound = Literal["matrix units", "memory bandwidth", "interconnect"]


class Estimate(Record):
    """The job on one accelerator. Times, costs and energy are estimates."""

    accelerator: str
    fits: bool
    confirmed: bool  # by the TPU compiler
    chips: int
    hosts: int
    topology: str
    mesh: dict[str, int]
    remat: str
    accumulation: int
    bytes_per_chip: int
    estimated_bytes_per_chip: int  # with no compiler
    chip_bytes: int  # that a program may use
    memory: dict[str, int]  # `bytes_per_chip`, by kind
    step_seconds: float
    hours: float
    cost_usd: float  # for the run's own `launch.capacity`
    on_demand_usd: float
    spot_usd: float | None
    energy_kwh: float
    mfu: float
    bound: Bound
    ranges: dict[str, tuple[float, float]]  # limits go by the high ends
    measured_runs: tuple[str, ...] = ()  # whose step times these figures follow


class Alternative(Estimate):
    description: str
    changes: dict[str, JsonValue]  # as for `--set`


class Program(Record):
    """One that runs after training, or between its steps."""

    name: str
    accelerator: str
    fits: bool
    bytes_per_chip: int
    chip_bytes: int
    fault: str = ""


class Plan(Estimate, Manifest):
    FORMAT = "plan"

    refusal: str  # why the run may not start, or nothing
    missing_bytes: int
    method: str
    compiles: int  # that were not found in the cache
    programs: tuple[Program, ...]
    advice: tuple[str, ...]
    alternatives: tuple[Alternative, ...]
    comparison: tuple[Estimate, ...]
    prices_dated: str
    basis: str = ""  # whether the times are measured or cautious, in words


class PredictPlan(Manifest):
    """That of the predict pipeline. Times and costs are estimates."""

    FORMAT = "predict_plan"

    accelerator: str
    fits: bool
    refusal: str
    mesh: dict[str, int]
    batch_size: int  # that is decoded at once by all replicas, or 0
    memory: dict[str, int]  # on each chip, by kind
    loading_bytes: int  # the most, while the weights are read
    bytes_per_chip: int
    chip_bytes: int
    rows: int
    new_tokens: int  # if every answer reaches its limit
    hours: float
    cost_usd: float
    ranges: dict[str, tuple[float, float]]
