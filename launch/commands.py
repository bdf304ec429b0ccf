"""Each command's arguments to its work, and its result to text."""

import shlex
from argparse import Namespace
from typing import Any, NamedTuple

from ..trainer.errors import UserError
from ..trainer.tracking.console import describe
from .compose import Request, as_yaml, compose


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str
    succeeded: bool = True


def _of_run(summary: dict[str, Any]) -> Outcome:
    text = describe(summary)
    if summary["status"] in ("stopped", "failed"):
        text += f"\nTo go on         widthwise resume {shlex.quote(summary['dir'])}"
    return Outcome(summary, text, summary["status"] in ("finished", "stopped"))


def _train(args: Namespace, request: Request) -> Outcome:
    from .train import train, train_each

    if not args.multirun:
        return _of_run(train(request))
    runs = [_of_run(summary) for summary in train_each(request)]
    text = "\n\n".join(f"{' '.join(run.data['overrides'])}\n{run.text}" for run in runs)
    return Outcome({"runs": [run.data for run in runs]}, text, all(run.succeeded for run in runs))


def _sweep(request: Request) -> Outcome:
    from .studies.sweep import describe_sweep, sweep

    result = sweep(request)
    if "run" in result:
        return _of_run(result["run"])._replace(data=result)
    return Outcome(result, describe_sweep(result), result["best_lr"] is not None)


def dispatch(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    if args.command == "resume":
        from .resume import resume

        return _of_run(resume(args.run, overrides, args.from_step, args.skip))
    if args.command == "critical-batch":
        from .studies.critical import critical_batch, describe_critical

        return Outcome(result := critical_batch(args.run, overrides), describe_critical(result))
    if args.command == "spikes":
        from .spikes import describe_spikes, spikes

        if overrides:
            raise UserError(f"spikes takes one file and no overrides, but got {overrides[0]}")
        result = spikes(args.file, args.step, args.loss, args.grad_norm, args.warmup, args.encoding)
        return Outcome(result, describe_spikes(result))

    request = Request(overrides, args.config_dir, args.config_name)
    if args.cfg:
        values = compose(request)
        return Outcome(values, as_yaml(values).rstrip())
    match args.command:
        case "train":
            return _train(args, request)
        case "sweep":
            return _sweep(request)
        case "plan":
            from .plan import describe_plan, plan

            return Outcome(result := plan(request), describe_plan(result))
        case "bench":
            from .bench.report import describe_bench
            from .bench.run import bench

            return Outcome(result := bench(request), describe_bench(result))
        case "coord-check":
            from .studies.coordinates import coordinate_check, describe_check

            return Outcome(result := coordinate_check(request), describe_check(result))
        case "transfer":
            from .studies.transfer import describe_transfer, transfer

            return Outcome(result := transfer(request), describe_transfer(result))
        case _:
            from .studies.ablate import ablate, describe_ablation

            return Outcome(result := ablate(request), describe_ablation(result))
