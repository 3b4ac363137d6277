"""Makes a plan: chooses what is left open, has it compiled, and judges the result."""

from collections.abc import Callable, Iterator

from tpuflow.config import availability, batch, hardware, targets
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core.errors import InputError
from tpuflow.models.spec import ModelSpec
from tpuflow.planner import capacity, prices, search, slices
from tpuflow.planner.advice import advice
from tpuflow.planner.alternatives import alternatives
from tpuflow.planner.calibration import cautious_hours, slowdown_of
from tpuflow.planner.compiler import Answer, Compiler, ProgramName
from tpuflow.planner.estimate import cautious, estimate_of
from tpuflow.planner.search import Selection
from tpuflow.planner.text import amount, gibibytes
from tpuflow.planner.workload import Workload
from tpuflow.runs.plan import Alternative, Estimate, Plan, Program
from tpuflow.runs.timings import timings_of

SLICES_COMPILED = 3


def make_plan(
    settings: Settings,
    spec: ModelSpec,
    target: str = "",
    *,
    confirms_all: bool = False,
    predicts: bool = True,
    filled: float = 1,
    steps_done: int = 0,
    job_decides: bool = False,
    cache: str = "",
    reads_timings: bool = True,
) -> Plan:
    """With `confirms_all`, the compiler also checks a hopeless case and the alternatives.

    With `job_decides`, what the analytic estimate alone doubts is left for the job to try.
    With `reads_timings`, the times follow those of the finished runs in `settings.storage`.
    """
    timings = timings_of(settings, spec) if reads_timings else ()
    workload = Workload(spec, settings.train, timings)
    compiler = Compiler(cache or settings.storage)
    is_trained, remarks = steps_done >= settings.train.total_steps, []
    if steps_done and not is_trained:
        left = settings.train.total_steps - steps_done
        train = settings.train.model_copy(update={"steps": left})
        settings = settings.model_copy(update={"train": train})
        remarks.append(f"The run has reached step {steps_done:,}: this is for the {left:,} left.")

    def objection_to(selection: Selection) -> str:
        return "" if is_trained else _objection(settings, selection)

    def checked(selection: Selection) -> Selection:
        is_ruled_out = search.is_hopeless(selection) or objection_to(selection)
        return (
            search.confirm(selection, compiler) if confirms_all or not is_ruled_out else selection
        )

    if settings.is_open:
        selection = _chosen(settings, workload, target, checked)
    else:
        selection = checked(_named(settings, workload))
    if job_decides and search.may_yet_fit(selection):
        selection = selection._replace(fits=True)
    figures, objection = estimate_of(selection), objection_to(selection)
    is_going = selection.fits and not objection
    programs = tuple(_later_programs(selection, compiler, predicts)) if is_going else ()
    needs: list[Estimate | Program] = [figures, *programs]
    lacking = next((need for need in needs if not need.fits), None)
    others: tuple[Alternative, ...] = ()
    if not selection.fits:
        others = alternatives(
            selection.settings, workload, target, compiler if confirms_all else None
        )
    compared = slices.best_of_each(settings, workload, hardware.left_open("auto"), "")
    if overlong := targets.overlong(target, figures.ranges["hours"][1]):
        remarks.append(overlong)
    return Plan(
        **dict(figures.model_copy(update={"fits": not lacking})),
        refusal=_shortage(lacking, selection) if lacking else objection,
        missing_bytes=max(0, lacking.bytes_per_chip - lacking.chip_bytes) if lacking else 0,
        method=_method(selection, compiler),
        compiles=compiler.compiles,
        programs=programs,
        advice=(*remarks, *advice(selection, figures, filled)) if selection.fits else (),
        alternatives=others,
        comparison=tuple(map(estimate_of, compared)),
        prices_dated=prices.price_list()["dated"],
        basis=_basis(selection, reads_timings),
    )


def settings_for(settings: Settings, plan: Plan) -> Settings:
    """What the compiler has not confirmed, the job may yet correct on its own devices."""
    chosen: dict[str, object] = {"accelerator": plan.accelerator, "train.mesh": plan.mesh}
    if plan.confirmed:
        chosen |= {"train.remat": plan.remat, "train.accumulation": plan.accumulation}
    return settings_from(settings.model_dump(), chosen.items())


def _named(settings: Settings, workload: Workload) -> Selection:
    if not (selection := search.estimate(settings, workload)):
        batch.check_batch(settings)  # which says why no mesh takes it
    assert selection
    return selection


def _chosen(
    settings: Settings, workload: Workload, target: str, checked: Callable[[Selection], Selection]
) -> Selection:
    """The cheapest, or if none meets the deadline, the fastest.

    Where the compiler refuses one, or allows only a slower step, larger ones take its place.
    """
    availability.check_any_offered(settings, target)
    tried: list[Selection] = []
    while len(tried) < SLICES_COMPILED:
        too_few = {f.settings.hardware.chip.name: f.settings.hardware.chips for f in tried}
        found = slices.best_of_each(
            settings, workload, availability.choosable(settings), target, too_few
        )
        if not (estimated := min(found, key=slices.preference, default=None)):
            break
        tried.append(selection := checked(estimated))
        if selection.fits and (
            _objection(settings, estimated) or not _objection(settings, selection)
        ):
            break
    if not tried:
        raise InputError(
            f"accelerator: nothing that {settings.accelerator} may choose takes this model with "
            f"train.batch_size {settings.train.global_batch}. Name a slice, to see why."
        )
    return min(tried, key=lambda f: (not f.fits, bool(_objection(settings, f))))


def _objection(settings: Settings, selection: Selection) -> str:
    name, (hours, cost) = selection.settings.hardware.name, cautious(selection)
    likely = slowdown_of(selection).likely * selection.hours
    if settings.is_open and (limit := settings.deadline_hours) and hours > limit:
        parts, is_short = _parts(selection, lambda hours: f"{amount(hours)} hours", limit)
        return (
            f"deadline_hours: the fastest choice, {name}, may take {amount(hours)} hours, and the "
            f"limit is {limit:g}. {parts} Raise it"
            f"{'' if is_short else ', raise train.batch_size, or train less'}."
        )
    if settings.is_open and likely > (limit := slices.deadline(settings)):
        return (
            f"launch.max_hours: the fastest choice, {name}, would take about {amount(likely)} "
            f"hours, and the limit is {limit:g}. Raise it, raise train.batch_size, or train less."
        )
    if (limit := settings.max_cost_usd) and cost > limit:
        rate = cost / hours
        parts, is_short = _parts(selection, lambda hours: f"${amount(hours * rate)}", limit / rate)
        return (
            f"max_cost_usd: training on {name} may cost ${amount(cost)}, and the limit is "
            f"${amount(limit)}. {parts} Raise it, {'' if is_short else 'lower train.steps, '}or "
            "choose a cheaper accelerator or launch.capacity."
        )
    return ""


def _parts(selection: Selection, shown: Callable[[float], str], limit: float) -> tuple[str, bool]:
    """Say what makes up the cautious figure, and whether the start alone takes `limit` hours."""
    slowdown, overhead = slowdown_of(selection), cautious_hours(0, selection.settings)
    why = (
        "by their measured time and a margin"
        if slowdown.runs
        else f"at {slowdown.high:g} times the estimate until a finished run has measured them"
    )
    text = f"The steps count as {shown(slowdown.high * selection.hours)}, {why}."
    if overhead:
        text += (
            f" Any job, however short, also counts {60 * overhead:.0f} minutes to start, compile "
            f"and save, which is {shown(overhead)}."
        )
    return text, overhead >= limit


def _basis(selection: Selection, has_looked: bool) -> str:
    slowdown, chip = slowdown_of(selection), selection.settings.hardware.chip.name
    if runs := slowdown.runs:
        return (
            f"Times are calibrated: on {chip}, this model's step measured "
            f"{amount(slowdown.likely)} times the estimate, in the run{'s' * (len(runs) > 1)} "
            f"{', '.join(runs)}. Limits go by {amount(slowdown.high)} times, the high end."
        )
    why = f"no finished run in storage has timed this model on {chip}"
    return (
        f"Limits go by a cautious figure, the high end: {slowdown.high:g} times the estimate of a "
        f"tuned step, since {why if has_looked else 'the bucket is read only with --read-bucket'}."
    )


def _later_programs(selection: Selection, compiler: Compiler, predicts: bool) -> Iterator[Program]:
    settings = search.with_choice(selection.settings, selection.candidate.choice)
    predict = settings.predict.model_copy(update={"batch_size": None})
    jobs: dict[str, tuple[ProgramName, Settings, float]] = {
        # While it validates, training keeps the optimizer's state on the chips.
        "validate": (
            "evaluate",
            settings.model_copy(update={"predict": predict}),
            selection.candidate.memory["optimizer"],
        ),
        "evaluate": ("evaluate", settings.for_job("evaluate"), 0),
        "predict": ("predict", settings.for_job("predict"), 0),
    }
    if not predicts:
        del jobs["predict"]
    for name, (program, job, resident) in jobs.items():
        slice_, workload = job.hardware, selection.workload
        answer = compiler.ask(program, job, workload) if selection.answer else None
        if not answer:
            weights = workload.least_bytes * slice_.slices / slice_.devices
            if weights <= capacity.room(slice_):
                continue
            answer = Answer(fits=False, bytes=int(weights))
        needed = answer.bytes + resident
        yield Program(
            name=name,
            accelerator=slice_.name,
            fits=answer.fits and (not resident or needed <= capacity.room(slice_)),
            bytes_per_chip=int(slice_.chip.devices * needed),
            chip_bytes=int(slice_.chip.devices * capacity.room(slice_)),
            fault=answer.fault,
        )


def _shortage(need: Estimate | Program, selection: Selection) -> str:
    name, fault = "train", selection.answer.fault if selection.answer else ""
    if isinstance(need, Program):
        name, fault = need.name, need.fault
    if fault:
        return f"accelerator: {need.accelerator} cannot run the step that would {name}: {fault}"
    text = f"accelerator: the step that would {name} does not fit {need.accelerator}."
    if (missing := need.bytes_per_chip - need.chip_bytes) > 0:
        text += (
            f" It needs {'about ' * (not selection.answer)}{gibibytes(need.bytes_per_chip)} on "
            f"each chip, which has {gibibytes(need.chip_bytes)}: {gibibytes(missing)} are missing."
        )
    fixes = {"train": "", "validate": " Raise train.accumulation, or choose a larger accelerator."}
    return text + fixes.get(
        name, f" Lower predict.batch_size, or name a larger {name}.accelerator."
    )


def _method(selection: Selection, compiler: Compiler) -> str:
    if selection.answer:
        return f"Memory is the TPU compiler's own figure (libtpu {compiler.version})."
    why = compiler.trouble or "the answer is plain without the compiler; --confirm asks it"
    if selection.settings.hardware.platform != "tpu":
        why = "only for a TPU can the compiler be asked"
    return f"Memory is an analytic estimate: {why}."
