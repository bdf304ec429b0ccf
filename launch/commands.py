"""Each command's arguments to its work, and its result to text."""

import shlex
from argparse import Namespace
from typing import Any, NamedTuple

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


def dispatch(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    if args.command == "resume":
        from .resume import resume

        return _of_run(resume(args.run, overrides))

    request = Request(overrides, args.config_dir, args.config_name)
    if args.cfg:
        values = compose(request)
        return Outcome(values, as_yaml(values).rstrip())
    if args.command == "plan":
        from .plan import describe_plan, plan

        result = plan(request)
        return Outcome(result, describe_plan(result))
    if args.command == "bench":
        from .bench.report import describe_bench
        from .bench.run import bench

        result = bench(request)
        return Outcome(result, describe_bench(result))
    return _train(args, request)
