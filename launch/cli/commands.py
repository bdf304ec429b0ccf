"""Each command's arguments to its work, and its result to text."""

import json
import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from ...trainer.config import WandbConfig, parse
from ...trainer.errors import UserError
from ..config import unused
from ..config.compose import Request, as_yaml, compose, overruled
from ..terminal.output import printable, say, show
from ..views.console import describe


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str
    succeeded: bool = True


def _dashboard_line(summary: dict[str, Any]) -> str:
    root = Path(summary["dir"]).parent
    program = "widthwise" if shutil.which("widthwise") else sys.argv[0]  # `make train` activates no environment
    folder = [] if root == Path("runs").absolute() else [str(root)]
    return f"\nTo look at it    {shlex.join([program, 'dashboard', *folder])}"


def _of_run(summary: dict[str, Any]) -> Outcome:
    if "script" in summary:
        return Outcome(summary, summary["script"].rstrip())
    if summary["status"] == "running":
        run, how = shlex.quote(summary["dir"]), summary["slurm_id"]
        lines = [f"Submitted as Slurm job {how}" if how else "Started, detached"]
        lines += [f"To follow it     widthwise logs {run}", f"To stop it       widthwise stop {run}"]
        return Outcome(summary, printable("\n".join(lines) + _dashboard_line(summary)))
    text = describe(summary)
    if summary["status"] in ("stopped", "failed"):
        text += f"\nTo go on         widthwise resume {shlex.quote(summary['dir'])}"
    text += _dashboard_line(summary)
    return Outcome(summary, text, summary["status"] in ("finished", "stopped"))


def _train(args: Namespace, request: Request) -> Outcome:
    from ..runs.train import train, train_each

    if not args.multirun:
        return _of_run(train(request))
    runs = [_of_run(summary) for summary in train_each(request)]
    text = "\n\n".join(f"{' '.join(run.data['overrides'])}\n{run.text}" for run in runs)
    return Outcome({"runs": [run.data for run in runs]}, text, all(run.succeeded for run in runs))


def _of_study(kind: str, result: dict[str, Any]) -> Outcome:
    """A study with no answer has not succeeded."""
    if result.get("status") == "running":
        return _of_run(result | {"slurm_id": None})._replace(data=result)
    match kind:
        case "sweep" | "auto" if "run" in result:
            return _of_run(result["run"])._replace(data=result)
        case "sweep":
            from ..studies.sweep.run import describe_sweep

            return Outcome(result, describe_sweep(result), "dry_run" in result or result["best_lr"] is not None)
        case "ladder":
            from ..studies.ladder.run import describe_ladder

            return Outcome(result, describe_ladder(result), not result.get("message"))
        case "auto":
            from ..studies.auto.report import describe_auto

            return Outcome(result, describe_auto(result), not result.get("message"))
        case "critical-batch":
            from ..studies.critical_batch.run import describe_critical

            return Outcome(result, describe_critical(result), result["bound"] != "none")
        case "transfer":
            from ..studies.transfer.run import describe_transfer

            return Outcome(result, describe_transfer(result))
        case "coord-check":
            from ..studies.coord_check.run import describe_check

            return Outcome(result, describe_check(result))
        case _:
            from ..studies.ablate.run import describe_ablation

            return Outcome(result, describe_ablation(result), not result.get("message"))


def _resume(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    from ..stored.find import find_study

    if study := find_study(args.run):
        from ..studies.resume import resume as resume_study

        if args.from_step is not None or args.skip:
            raise UserError(f"--from-step and --skip are for a run, and {study} is a study")
        return _of_study(*resume_study(study, overrides))
    from ..runs.resume import resume

    return _of_run(resume(args.run, overrides, args.from_step, args.skip))


def _branch(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    from ..runs.branch import branch

    cooldown = args.cooldown
    if isinstance(cooldown, str) and "=" in cooldown:  # an override that follows the bare flag
        overrides, cooldown = (args.cooldown, *overrides), True
    elif isinstance(cooldown, str):
        if not cooldown.isdecimal() or not int(cooldown):
            raise UserError(f"--cooldown takes a count of steps, not {cooldown!r}")
        cooldown = int(cooldown)
    return _of_run(branch(args.run, overrides, args.step, cooldown))


def _average(args: Namespace) -> Outcome:
    from ..tools.average import average

    words = args.steps.split(",") if args.steps else []
    if not all(word.strip().isdecimal() for word in words):
        raise UserError(f"--steps takes steps with commas between them, not {args.steps!r}")
    result = average(args.runs, args.out, [int(word) for word in words] or None, args.last)
    lines = ["The mean of", *(f"  {path}" for path in result["averaged"]), f"is {result['dir']}"]
    return Outcome(
        result, printable("\n".join([*lines, f"To score it      widthwise eval {shlex.quote(result['dir'])}"]))
    )


def _eval(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    from ..tools.evaluation import harness, positions, score
    from ..tools.loading import choose_model

    for option in ("include_path", "limit", "shots") if not args.tasks else ():
        if vars(args)[option] is not None:
            say(f"warning: --{option.replace('_', '-')} has no effect without --tasks")
    if args.tasks:
        harness.require_harness(args.include_path)
    chosen, result, texts = choose_model(args.run, args.step), {}, []
    if chosen.run or not args.tasks or args.plot or "data.val" in Request(overrides).keys():  # noqa: SIM118
        result = score.score_model(chosen, overrides)
        texts += [score.describe_score(result), positions.describe(result)]
    if args.plot:
        result["plot"] = positions.plot(result, args.plot)
        texts.append(printable(f"The plot is {result['plot']}"))
    if args.tasks:
        options = (args.tasks.split(","), args.include_path, args.limit, args.shots, overrides)
        result |= harness.score_on_tasks(chosen, *options)
        texts.append(harness.describe_tasks(result))
    return Outcome(result, "\n\n".join(filter(None, texts)))


def _job(args: Namespace) -> Outcome:
    from ..jobs import control, overview, study_control
    from ..stored.find import find_run, find_study

    if args.command == "runs":
        return Outcome(result := overview.runs(args.folder), overview.describe_runs(result))
    if study := find_study(args.run):
        if args.command == "stop":
            return Outcome(found := study_control.stop(study, not args.no_wait), study_control.describe(found))
        found = study_control.logs(study, not args.no_follow, sys.stderr if args.json else None)
        return Outcome(found, study_control.describe(found))
    if args.command == "stop":
        found = control.stop(find_run(args.run), not args.no_wait)
    else:
        found = control.logs(find_run(args.run), not args.no_follow, args.ranks, sys.stderr if args.json else None)
    said = f"{found['dir']}: {found['state']}" + (f", at step {found['step']:,}" if found["state"] != "running" else "")
    said += "; it has been asked to save and stop" if args.command == "stop" and found["state"] == "running" else ""
    return Outcome(found, printable(said + (f"; {found['message']}" if found["message"] else "")))


def _look(args: Namespace) -> Outcome:
    from ..stored.find import find_folder

    if args.command == "dashboard":
        from ..dashboard.server import serve

        def ready(url: str) -> None:
            show(json.dumps({"url": url}) if args.json else f"The dashboard is at {url}  Ctrl-C ends it.")

        serve(args.folder, args.port, ready)
        return Outcome({}, "")
    folders = [find_folder(name) for name in args.runs or ["runs"]]
    if args.command == "report":
        from ..dashboard.page import report

        return Outcome(result := report(folders, args.out), f"The report is {result['out']}")
    from ..runs.upload import upload

    result = upload(folders)
    return Outcome(
        result, "\n".join(f"Uploaded {path}" for path in result["uploaded"]) or "There was nothing to upload."
    )


def _on_stored(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    """The commands that compose no config of their own."""
    if overrides and args.command not in ("resume", "branch", "critical-batch", "eval", "sample"):
        hint = "; --steps takes commas, as in 20,30" if args.command == "average" and overrides[0].isdecimal() else ""
        raise UserError(f"{args.command} takes no overrides, but got {overrides[0]}{hint}")
    bare = next((word for word in overrides if "=" not in word), None)
    if bare and (option := {"sample": "--prompt ", "eval": "data.val="}.get(args.command)):
        raise UserError(f"cannot read {bare!r} as KEY=VALUE; did you mean {option}{shlex.quote(bare)}?")
    match args.command:
        case "resume":
            return _resume(args, overrides)
        case "branch":
            return _branch(args, overrides)
        case "average":
            return _average(args)
        case "clean":
            from ..runs.clean import clean, describe_clean

            return Outcome(result := clean(args.folder, args.remove, args.cache), describe_clean(result))
        case "critical-batch":
            from ..studies.critical_batch.run import critical_batch

            return _of_study(args.command, critical_batch(args.run, overrides))
        case "runs" | "logs" | "stop":
            return _job(args)
        case "dashboard" | "report" | "upload":
            return _look(args)
        case "eval":
            return _eval(args, overrides)
        case "sample":
            from ..tools.sample import sample

            options = (
                args.tokens,
                args.temperature,
                args.top_k,
                args.seed,
                args.step,
                overrides,
                args.chat,
                args.system,
            )
            return Outcome(result := sample(args.run, args.prompt, *options), printable(result["text"]))
        case "forecast":
            from ..tools.forecast.command import describe_forecast, forecast

            result = forecast(args.table, args.parameters, args.tokens, args.flops, args.encoding)
            return Outcome(result, describe_forecast(result))
        case "export":
            from ..tools.export.export import export

            result = export(args.run, args.dir, args.step, args.dtype)
            return Outcome(result, "Step {step:,} is in {dir}, as {architecture}.".format(**result))
        case _:
            from ..tools.spikes import describe_spikes, spikes

            result = spikes(args.file, args.step, args.loss, args.grad_norm, args.warmup, args.encoding)
            return Outcome(result, describe_spikes(result))


def _shown_config(command: str, request: Request) -> dict[str, Any]:
    """For `train`, the values that the run would use. The other commands put defaults of their own beneath them."""
    from ..config.resolve import resolved_values

    values = compose(request)
    try:
        return resolved_values(request, values) if command == "train" else values
    except UserError as error:
        say(f"warning: these are the values as given, since a run would stop here: {error}")
        return values


def dispatch(args: Namespace, overrides: tuple[str, ...]) -> Outcome:
    if not vars(args).get("cfg"):
        unused.warn_of_foreign(args.command, Request(overrides).keys(), bool(vars(args).get("config_name")))
    if "cfg" not in args:
        return _on_stored(args, overrides)
    request = Request(overrides, args.config_dir, args.config_name)
    for warning in () if vars(args).get("multirun") else overruled(request):
        say(f"warning: {warning}")
    if args.cfg:
        values = _shown_config(args.command, request)
        return Outcome(values, as_yaml(values).rstrip())
    match args.command:
        case "train":
            return _train(args, request)
        case "sweep":
            from ..studies.sweep.run import sweep

            return _of_study(args.command, sweep(request))
        case "ladder":
            from ..studies.ladder.run import ladder

            return _of_study(args.command, ladder(request))
        case "auto":
            from ..studies.auto.run import auto

            return _of_study(args.command, auto(request))
        case "prepare":
            from ..runs.prepare import describe_corpus, prepare_ahead

            return Outcome(result := prepare_ahead(request), describe_corpus(result))
        case "workspace":
            from ..views.wandb.account import workspace

            result = workspace(parse(WandbConfig, compose(request)["wandb"], "wandb."))
            return Outcome(result, f"The workspace is at {result['url']}")
        case "plan":
            from ..tools.budget.first_answer import describe_plan_within, plan_within

            return Outcome(result := plan_within(request), describe_plan_within(result))
        case "bench":
            from ..tools.bench.report import describe_bench
            from ..tools.bench.run import bench

            return Outcome(result := bench(request), describe_bench(result))
        case "coord-check":
            from ..studies.coord_check.run import coordinate_check

            return _of_study(args.command, coordinate_check(request))
        case "transfer":
            from ..studies.transfer.run import transfer

            return _of_study(args.command, transfer(request))
        case _:
            from ..studies.ablate.run import ablate

            return _of_study(args.command, ablate(request))
