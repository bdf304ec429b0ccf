"""The `widthwise` command. It imports a command's code only to run it, so --help is instant."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr

from ...trainer.errors import RunError, UserError
from ...trainer.files import finite
from ..terminal.output import forgiving_stderr, say, show


def build_parser(kind: type[argparse.ArgumentParser] = argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser = kind(
        prog="widthwise",
        description="Train language models on sharded ranks. Settings are Hydra overrides: KEY=VALUE.",
        epilog="`widthwise train --cfg job` lists every key.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document; progress goes to stderr")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, composes: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document")
        if composes:
            sub.epilog = "Settings follow as Hydra overrides, such as model=124m optim.lr=0.002."
            sub.add_argument("--cfg", "-c", choices=["job"], help="print the config that would be used, and do nothing")
            sub.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always does
            sub.add_argument("--config-dir", "-cd", metavar="DIR", help="your own groups and config files")
            sub.add_argument("--config-name", "-cn", metavar="NAME", help="a config file in that folder")
        return sub

    command("auto", "from a budget to a model: tune, choose the size and the length, and forecast the loss")
    train = command("train", "train a model")
    train.add_argument("--multirun", "-m", action="store_true", help="one run for each value of KEY=A,B,C")
    resume = command("resume", "continue a run from its last complete checkpoint, or a study", composes=False)
    resume.add_argument("run", metavar="RUN", help="a run or a study; overrides such as launch.nproc=4 may follow")
    resume.add_argument("--from-step", type=int, metavar="N", help="go back to the checkpoint of that step")
    resume.add_argument("--skip", metavar="A:B", help="skip the batches that steps A to B would train on")
    branch = command("branch", "start a new run from a run's checkpoint, with its config and state", composes=False)
    branch.add_argument("run", metavar="RUN", help="the parent; overrides such as data.weights=[1,3] may follow")
    branch.add_argument("--step", type=int, metavar="N", help="the checkpoint; default: the newest")
    usual = "decay the learning rate to zero; default: over a quarter of the steps so far"
    branch.add_argument("--cooldown", nargs="?", const=True, default=False, metavar="STEPS", help=usual)
    average = command("average", "make a model that is the mean of checkpoints", composes=False)
    average.add_argument("runs", metavar="RUN", nargs="+", help="runs, or the folders of checkpoints")
    average.add_argument("--steps", metavar="A,B", help="those checkpoints of each run")
    average.add_argument("--last", type=int, metavar="K", help="each run's newest; default: 3 of one run, 1 of several")
    average.add_argument("--out", metavar="NAME", help="a name beside the first run, or a path")
    clean = command("clean", "list the checkpoints and token caches that no run needs", composes=False)
    clean.add_argument("folder", metavar="FOLDER", nargs="?", default="runs", help="default: runs")
    clean.add_argument("--remove", action="store_true", help="delete what is listed")
    clean.add_argument("--cache", metavar="DIR", help="the token cache; default: the usual one, and the runs' own")
    runs = command("runs", "list the runs and their jobs", composes=False)
    runs.add_argument("folder", metavar="FOLDER", nargs="?", default="runs", help="default: runs")
    logs = command("logs", "show a job's output, and follow it until the job ends", composes=False)
    logs.add_argument("--no-follow", action="store_true", help="show what there is, and return")
    logs.add_argument("--ranks", action="store_true", help="the raw output of node 0's ranks")
    stop = command("stop", "save and stop a job, or take it out of its queue", composes=False)
    stop.add_argument("--no-wait", action="store_true", help="return without waiting for the save")
    for sub in (logs, stop):
        sub.add_argument("run", metavar="RUN", help="the folder or name of a run or a study")
    dashboard = command("dashboard", "serve a live page of the runs, on this machine only", composes=False)
    dashboard.add_argument("folder", metavar="FOLDER", nargs="?", default="runs", help="default: runs")
    dashboard.add_argument("--port", type=int, default=8470, metavar="N", help="default: 8470; 0 takes a free one")
    report = command("report", "write the dashboard's views as one HTML file", composes=False)
    report.add_argument("runs", metavar="RUN", nargs="+", help="a run, a study, or a folder of them")
    report.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")
    command("workspace", "make a ready W&B workspace in wandb.project")
    upload = command("upload", "send offline runs to W&B", composes=False)
    upload.add_argument("runs", metavar="RUN", nargs="*", help="a run, a study, or a folder of them; default: runs")
    command("prepare", "tokenize the data ahead of time")

    def of_model(
        name: str, summary: str, or_else: str = ", an export, or a model on the hub"
    ) -> argparse.ArgumentParser:
        sub = command(name, summary, composes=False)
        sub.add_argument("run", metavar="RUN", help=f"a run's folder or name{or_else}")
        sub.add_argument("--step", type=int, metavar="N", help="the checkpoint; default: the newest")
        return sub

    score = of_model("eval", "give loss, perplexity and bits per byte; data.val=SOURCE names other text")
    score.add_argument("--tasks", metavar="A,B", help="lm-evaluation-harness tasks to run as well")
    score.add_argument("--include-path", metavar="DIR", help="a folder of your own tasks")
    score.add_argument("--limit", type=int, metavar="N", help="examples of each task")
    score.add_argument("--shots", type=int, metavar="N", help="solved examples before each question")
    score.add_argument("--plot", metavar="FILE", help="write the loss by position as an HTML page")
    sample = of_model("sample", "generate text")
    sample.add_argument("--prompt", default="", metavar="TEXT", help="default: begin a new document")
    sample.add_argument("--chat", action="store_true", help="answer the prompt as a user's message")
    sample.add_argument("--system", metavar="TEXT", help="a system message; it implies --chat")
    sample.add_argument("--tokens", type=int, default=200, metavar="N", help="at most this many; default: 200")
    sample.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token; default: 0.7")
    sample.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    sample.add_argument("--seed", type=int, default=0)
    export = of_model("export", "write a model that transformers loads", or_else="")
    export.add_argument("dir", metavar="DIR", help="a new or empty folder")
    export.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32")
    command("sweep", "tune the learning rate on a narrow proxy model, and write the config of the wide model")
    command("ladder", "train small sizes with the target's recipe, fit a scaling law, and forecast the target's loss")
    forecast = command(
        "forecast", "give the loss of any size and length, or the best size for a budget", composes=False
    )
    forecast.add_argument("table", metavar="TABLE_OR_STUDY", help="a ladder, or a CSV of parameters, tokens and loss")
    forecast.add_argument("--parameters", type=float, metavar="N", help="as 7e9; default: those of a ladder's target")
    forecast.add_argument("--tokens", type=float, metavar="D")
    forecast.add_argument(
        "--flops", type=float, metavar="C", help="a budget of 6 N D; alone, it asks for the best size"
    )
    forecast.add_argument("--encoding", default="utf-8-sig", help="the file's, if it is not UTF-8")
    command("coord-check", "check that activations keep their size as the model widens")
    command("transfer", "plot loss against learning rate at several widths, depths and lengths")
    spikes = command("spikes", "find the loss spikes and divergences in a loss curve", composes=False)
    spikes.add_argument("file", metavar="FILE", help="a run, a CSV or JSON Lines file, or a trainer_state.json")
    for option, what in (("--step", "steps"), ("--loss", "training loss"), ("--grad-norm", "gradient norms")):
        spikes.add_argument(option, metavar="COLUMN", help=f"the column of {what}, if it is not obvious")
    spikes.add_argument("--warmup", type=int, metavar="STEP", help="the warm-up's last step; default: about 2%%")
    spikes.add_argument("--encoding", default="utf-8-sig", help="the file's, if it is not UTF-8")
    critical = command("critical-batch", "measure a run's critical batch size by branching from it", composes=False)
    critical.add_argument("run", metavar="RUN", help="a run; overrides such as critical_batch.step=200 may follow")
    command("ablate", "train with each part of the training recipe removed in turn")
    command("plan", "say whether a run fits in GPU memory, and how long it will take, or what a budget buys")
    command("bench", "time the training step beside transformers' Llama")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, overrides = parser.parse_known_args(argv)
    if flags := [word for word in overrides if word.startswith("-")]:
        hint = "; a config file is -cd FOLDER -cn NAME" if flags[0].startswith("--config") else ""
        parser.error(f"unknown option {flags[0]}; settings are written KEY=VALUE, with no dashes{hint}")
    from .commands import dispatch

    try:
        with redirect_stderr(forgiving_stderr()):
            outcome = dispatch(args, tuple(overrides))
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        code = 1 if isinstance(error, RunError) else 2
        if args.json:
            show(json.dumps({"error": str(error)}))
        return code
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    if outcome.text or outcome.data:
        show(json.dumps(finite(outcome.data), indent=2) if args.json else outcome.text)
    return 0 if outcome.succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
