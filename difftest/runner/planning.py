"""From a request to a plan. The checks that need no worker come first, so that bad input fails fast."""

import hashlib
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from ..adapter import pin, variants
from ..adapter.registry import resolve
from ..errors import UsageError
from ..flags import Request, read_duration
from ..results import store
from ..results.known_failures import read_ledger
from ..results.records import Run, Stored
from ..spec import captures
from ..spec.auto import AUTO
from ..spec.auto.search import size_rank
from ..spec.case import COMPILED, Case
from ..spec.draws import Draws, captures_of
from ..spec.suite import MAX_CASES, Suite, load_suite
from .auto import Chosen, choose_cases
from .commits import record_commits
from .fork_server import ForkServer
from .known import check_names
from .plan import Plan, done_from
from .process import Limits
from .resume import check_resumable


def make_plan(request: Request, fork_server: ForkServer | None = None) -> tuple[Plan, Path, Stored | None]:
    """The plan, the folder for its results, and what a resumed run already has there."""
    duration = _duration(request)
    folder = _folder(request)
    earlier, held = None, store.contents(folder)
    if held and not (request.resume or request.overwrite):
        raise UsageError(
            f"--out {folder} holds an earlier run. Name another folder, add --resume to complete "
            "that run, or add --overwrite to replace it."
        )
    if request.resume and held:
        earlier = store.read_run(folder), store.read_results(folder)
        request = _as_before(request, earlier[0])
    elif request.resume and not (request.suites or request.case or request.impl):
        raise UsageError(f"--resume: {folder} holds no run. Check --out.")
    suites = request.suites or ([] if request.case else ["smoke"])
    loaded = [load_suite(name) for name in suites if name != AUTO]
    named = [Case.parse(case_id) for case_id in request.case]
    own, shard = _gather(loaded, named), _read_shard(request.shard)
    seed = secrets.randbelow(2**31) if duration and request.seed is None else request.seed
    specs = resolve(request.impl, _swept(loaded, earlier))
    own_ledger = [entry for path in request.ledger for entry in read_ledger(Path(path))]
    limits = read_limits(request.timeout, request.compile_timeout)

    if request.compile_only and request.device == "cuda":
        raise UsageError("--compile-only uses no GPU. Leave --device out.")

    # In one side of a gate, a kernel that does not load is a finding, not bad usage.
    if pinned := pin.VARIABLE in os.environ:
        specs = pin.keep_apart(specs)
    sources = [*(source for suite in loaded for source in suite.sources), *named]
    for digest in captures_of(sources) if duration else ():
        captures.find(digest)
    auto = Chosen([], {})
    if AUTO in suites:
        device = "cpu" if request.compile_only else request.device
        asking = Plan.of(specs, device, limits, compile_only=request.compile_only)
        asking.lenient = pinned
        # Shards must split one list, whatever seeds they draw with.
        auto = choose_cases(asking, (request.seed if request.shard else seed) or 0, fork_server)
    own = _gather([], [*own, *auto.cases])
    rank = size_rank if auto.cases else None
    cases = _select(own, shard, rank)
    draws = Draws(own, [*sources, *auto.cases], seed or 0, shard, rank) if duration else None
    run = Run(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        device="cpu" if request.compile_only else request.device or "",
        environment={},
        impls=[],
        cases=cases,
        suites=suites,
        ledgers=request.ledger,
        shard=request.shard,
        shard_of=_digest(own) if request.shard else "",
        timeout=limits.run,
        compile_only=request.compile_only,
        delay_seed=request.delay_seed or 0,
        emulate=request.emulate or None,
        strict_hazards=request.strict_hazards or None,
        seed=seed,
        auto=auto.combinations or None,
    )
    if draws:
        run = replace(run, cases=[], suite_cases=cases, duration=duration, cut_short=True)
    plan = Plan(run, specs, limits, own_ledger, lenient=pinned, draws=draws, out_held=held)
    plan.interactive, plan.done = request.interactive, done_from(earlier[1] if earlier else ())
    plan.tensors_folder = str(folder / "tensors") if request.save_tensors else None
    return plan, folder, earlier


def check_discovered(plan: Plan, folder: Path, earlier: Stored | None) -> None:
    """Make the checks that need the implementations loaded. A resumed run takes on its old description.

    Any other records the commits of its implementations.
    """
    run = plan.run
    emulated = any(info.mode == "emulated" for info in run.impls)
    only_built = any(info.mode == "compiled" for info in run.impls)
    unloaded = plan.lenient and any(info.unavailable for info in run.impls)
    for flag, given in (("--delay-seed", run.delay_seed), ("--strict-hazards", run.strict_hazards)):
        if given and not (emulated or unloaded):
            lack = "this run only builds them" if only_built else "this run has none"
            raise UsageError(f"{flag} acts on emulated kernels, and {lack}. Leave it out.")
    if run.emulate and not (any(info.mode for info in run.impls) or unloaded):
        raise UsageError('--emulate acts on kernels that declare arch="sm_100a", and this run has none.')
    run.absent_from_run = check_names(plan.ledger, plan.subjects, strict=not unloaded)
    if earlier:
        check_resumable(*earlier, plan, folder)
        plan.run = replace(
            earlier[0],
            cases=run.cases,
            timeout=run.timeout,
            ledgers=run.ledgers,
            absent_from_run=run.absent_from_run,
        )
    elif not plan.lenient:  # A side of a gate has its `revision`.
        record_commits(plan.subjects)


def _duration(request: Request) -> float | None:
    if request.duration is None:
        if request.seed is not None and AUTO not in request.suites:
            raise UsageError(
                "--seed sets the sequence of --for, or the cases of auto. Add one, or leave it out."
            )
        return None
    if request.resume:
        raise UsageError("--resume completes a fixed list of cases, and --for has none. Leave one out.")
    if request.compile_only:
        raise UsageError("--for draws new values, and --compile-only runs none. Leave one out.")
    if pin.VARIABLE in os.environ:
        raise UsageError("both sides of a gate must run the same cases, so it cannot take --for.")
    return read_duration(request.duration)


def _folder(request: Request) -> Path:
    if request.resume and request.overwrite:
        raise UsageError("--resume keeps results and --overwrite destroys them. Use one.")
    if request.out is not None:
        return Path(request.out)
    if not request.resume:
        return store.new_folder()
    if runs := sorted(store.REPORTS.glob(f"[0-9]*/{store.RUN}")):
        return runs[-1].parent
    raise UsageError(f"--resume: there is no run in {store.REPORTS}/. Name its folder with --out.")


def _as_before(request: Request, run: Run) -> Request:
    """Whatever the command line leaves out is taken from the stored run."""
    if timed := next((part for part in (run, *run.parts) if part.duration), None):
        raise UsageError(
            "--resume: that run had --for, so it has no list of cases to complete. Start a new run; "
            f"--seed {timed.seed} repeats its sequence."
        )
    if request.shard not in (None, run.shard):
        raise UsageError(
            f"--resume: that run is of shard {run.shard or '1/1'}. Give each shard its own --out."
        )
    if request.suites or request.case:
        request = replace(request, shard=run.shard)
    else:
        request = replace(request, case=run.cases, shard=None)
    return replace(
        request,
        impl=request.impl or [info.argument for info in run.impls if info.named],
        ledger=request.ledger or run.ledgers,
        device=request.device or run.device,
        compile_only=request.compile_only or run.compile_only,
        delay_seed=run.delay_seed if request.delay_seed is None else request.delay_seed,
        emulate=request.emulate or bool(run.emulate),
        strict_hazards=request.strict_hazards or bool(run.strict_hazards),
        timeout=run.timeout if request.timeout is None else request.timeout,
        seed=run.seed if request.seed is None else request.seed,
    )


def _swept(suites: list[Suite], earlier: Stored | None) -> dict[str, str]:
    """The variants that the suites ask for, or that the suites of a resumed run did, and who asks."""
    names = [info.argument for info in earlier[0].impls if not info.named] if earlier else []
    resumed = {name: "--resume" for name in names if variants.split(name)[1]}
    return resumed | {name: str(suite.path) for suite in suites for name in suite.variants}


def _gather(suites: list[Suite], named: list[Case]) -> list[Case]:
    listed = (case for suite in suites for _, sweep in suite.sweeps for case in sweep)
    cases = list(dict.fromkeys([*listed, *named]))
    if len(cases) > MAX_CASES:
        raise UsageError(
            f"these suites give {len(cases):,} cases, and a run may have {MAX_CASES:,}. Split it."
        )
    return cases


def _digest(cases: list[Case]) -> str:
    return hashlib.sha256(" ".join(case.id for case in cases).encode()).hexdigest()[:8]


def _read_shard(shard: str | None) -> tuple[int, int]:
    if shard is None:
        return 1, 1
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard {shard}: write I/N with I from 1 to N, such as 1/4.")
    return int(match[1]), int(match[2])


def _select(cases: list[Case], shard: tuple[int, int], rank: Callable[[Case], int] | None) -> list[str]:
    cases = cases[shard[0] - 1 :: shard[1]]
    for digest in {case.capture for case in cases if case.capture}:
        captures.find(digest)
    # xdist hands out runs of neighbours, so cases that need one compiled kernel meet in one worker.
    # Rare dtypes and head dims cost most compiling for each case, so they must not be left for the end.
    counts, firsts = Counter((case.dtype, case.head_dim) for case in cases), dict[object, int]()
    cases.sort(
        key=lambda case: (
            counts[case.dtype, case.head_dim],
            likely_kernel(case),
            firsts.setdefault(_sizes(case), len(firsts)),
        )
    )
    return [case.id for case in (sorted(cases, key=rank) if rank else _backward_first(cases))]


def _sizes(case: Case) -> tuple[object, ...]:
    """torch.compile builds a kernel for each."""
    return case.batch, case.heads_q, case.seqlen_q, case.seqlen_k, case.softmax_scale, case.layout


def _backward_first(cases: list[Case]) -> list[Case]:
    """Backward kernels take longest to compile, and no builder can do that.

    So they are spread over the first quarter, which xdist divides among all its workers at the start.
    """
    forward = [case for case in cases if not case.backward]
    groups = [list(group) for _, group in groupby((case for case in cases if case.backward), likely_kernel)]
    count = len(forward)
    for number in reversed(range(len(groups))):
        place = number * max(0, len(cases) // 4 - (len(cases) - count)) // len(groups)
        forward[place:place] = groups[number]
    return forward


def likely_kernel(case: Case) -> tuple[object, ...]:
    """Return the values of a case that libraries usually compile in."""
    return tuple([convert(getattr(case, name) or 0) for name, convert in COMPILED])


def read_limits(timeout: float | None, compile_timeout: float | None) -> Limits:
    run = read_seconds("--timeout", timeout, Limits.run)
    return Limits(run, read_seconds("--compile-timeout", compile_timeout, Limits.compile))


def read_seconds(flag: str, value: float | None, default: float) -> float:
    if value is not None and not 0 < value < 1e9:
        raise UsageError(f"{flag} {value:g}: use a positive number of seconds.")
    return value or default
