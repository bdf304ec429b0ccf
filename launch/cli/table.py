"""Every command, with its arguments. The shell's parser and the Python functions are both made from this."""

import argparse
import textwrap
from dataclasses import replace

from ..studies.kinds import KINDS, Kind
from ..terminal.numbers import count
from .command import Argument, Command, Settings

_OF_A_MODEL = "a run's folder or name, an export, or a model on the hub"
_STEP = Argument("--step", type=int, metavar="N", help="the checkpoint; default: the newest")
_FOLDER = Argument("folder", metavar="FOLDER", nargs="?", default="runs", help="default: runs")
_JOB = Argument("run", metavar="RUN", help="the folder or name of a run or a study")
_ENCODING = Argument("--encoding", default="utf-8-sig", help="the file's, if it is not UTF-8")


def _flag(*names: str, help: str) -> Argument:
    return Argument(*names, action="store_true", help=help)


_STUDY_OPTIONS = {
    "compare": (
        Argument("--arm", action="append", metavar='"KEY=VALUE ..."', help="what one arm changes; give it for each"),
    ),
    "mix": (
        Argument("--loss", metavar="A,B", help="the table's losses to choose for; default: the mean of all"),
        Argument("--rank", metavar="OTHER_TABLE", help="predict a loss for each row of this one"),
        _ENCODING,
    ),
}


def _study(kind: Kind) -> Command:
    command = Command(
        kind.name,
        kind.summary,
        "studies.study",
        _STUDY_OPTIONS.get(kind.name, ()),
        settings=Settings.COMPOSED,
        sections=(kind.section, *kind.borrows),
        ignores=kind.ignores,
    )
    if not kind.takes_a_run:
        return command
    run = Argument("run", metavar="RUN", help=f"a run; overrides such as {kind.section}.step=200 may follow")
    return replace(command, arguments=(run,), settings=Settings.CHANGES)


_TRAINING = (
    Command(
        "train",
        "train a model",
        "training.train",
        (_flag("--multirun", "-m", help="one run for each value of KEY=A,B,C"),),
        Settings.COMPOSED,
    ),
    Command(
        "resume",
        "continue a run from its last complete checkpoint, or a study",
        "training.resume",
        (
            Argument("run", metavar="RUN", help="a run or a study; overrides such as launch.nproc=4 may follow"),
            Argument("--from-step", type=int, metavar="N", help="go back to the checkpoint of that step"),
            Argument("--skip", metavar="A:B", help="skip the batches that steps A to B would train on"),
        ),
        Settings.CHANGES,
    ),
    Command(
        "node",
        "be one node under any scheduler: start the run, or else continue it; exit code 75 asks for a retry",
        "training.node",
        settings=Settings.COMPOSED,
    ),
    Command(
        "branch",
        "start a new run from a run's checkpoint, with its config and state",
        "training.branch",
        (
            Argument("run", metavar="RUN", help="the parent; overrides such as data.weights=[1,3] may follow"),
            _STEP,
            Argument(
                "--cooldown",
                nargs="?",
                const=True,
                default=False,
                metavar="STEPS",
                help="decay the learning rate to zero; default: over a quarter of the steps so far",
            ),
        ),
        Settings.CHANGES,
    ),
    Command(
        "prepare",
        "tokenize the data ahead of time",
        "training.prepare",
        settings=Settings.COMPOSED,
        reads=("data", "model", "experiment", "train.steps", "train.tokens", "train.epochs", "train.b"),
    ),
)

_WATCHING = (
    Command("runs", "list the runs and their jobs", "watching.runs", (_FOLDER,)),
    Command(
        "logs",
        "show a job's output, and follow it until the job ends",
        "watching.logs",
        (
            _JOB,
            _flag("--no-follow", help="show what there is, and return"),
            _flag("--ranks", help="the raw output of node 0's ranks"),
        ),
    ),
    Command(
        "stop",
        "save and stop a job, or take it out of its queue",
        "watching.stop",
        (_JOB, _flag("--no-wait", help="return without waiting for the save")),
    ),
    Command(
        "clean",
        "list the checkpoints and token caches that no run needs",
        "watching.clean",
        (
            _FOLDER,
            _flag("--remove", help="delete what is listed"),
            Argument("--cache", metavar="DIR", help="the token cache; default: the usual one, and the runs' own"),
        ),
    ),
    Command(
        "dashboard",
        "serve a live page of the runs, on this machine only",
        "pages.dashboard",
        (_FOLDER, Argument("--port", type=int, default=8470, metavar="N", help="default: 8470; 0 takes a free one")),
    ),
    Command(
        "report",
        "write the dashboard's views as one HTML file",
        "pages.report",
        (
            Argument("runs", metavar="RUN", nargs="+", help="a run, a study, or a folder of them"),
            Argument("--out", default="report.html", metavar="FILE", help="default: report.html"),
        ),
    ),
    Command(
        "workspace",
        "make a ready W&B workspace in wandb.project",
        "watching.workspace",
        settings=Settings.COMPOSED,
        reads=("wandb.project", "wandb.entity"),
    ),
    Command(
        "upload",
        "send offline runs to W&B",
        "watching.upload",
        (Argument("runs", metavar="RUN", nargs="*", help="a run, a study, or a folder of them; default: runs"),),
    ),
)

# These use one device, so of `launch` they read only launch.device.
_OF_RANKS = (
    *("parallel", "launch.nproc", "launch.node", "launch.threads", "launch.timeout", "launch.max_restarts"),
    *("launch.detach", "launch.address", "launch.port", "launch.engine", "launch.partition", "launch.account"),
    *("launch.gpus", "launch.cpus", "launch.memory", "launch.time", "launch.grace", "launch.setup", "launch.options"),
    *("launch.dry_run", "launch.exclude", "launch.hosts", "launch.wrapper", "launch.python", "launch.srun", "check"),
)
_USING_A_MODEL = (
    Command(
        "eval",
        "give loss, perplexity and bits per byte; data.val=SOURCE names other text",
        "models.evaluate",
        (
            Argument("run", metavar="RUN", help=_OF_A_MODEL),
            _STEP,
            Argument("--tasks", metavar="A,B", help="lm-evaluation-harness tasks to run as well"),
            Argument("--include-path", metavar="DIR", help="a folder of your own tasks"),
            Argument("--limit", type=int, metavar="N", help="examples of each task"),
            Argument("--shots", type=int, metavar="N", help="solved examples before each question"),
            Argument("--plot", metavar="FILE", help="write the loss by position as an HTML page"),
        ),
        Settings.CHANGES,
        ignores=_OF_RANKS,
        bare_word_is="data.val=",
    ),
    Command(
        "sample",
        "generate text",
        "models.sample",
        (
            Argument("run", metavar="RUN", help=_OF_A_MODEL),
            _STEP,
            Argument("--prompt", default="", metavar="TEXT", help="default: begin a new document"),
            _flag("--chat", help="answer the prompt as a user's message"),
            Argument("--system", metavar="TEXT", help="a system message; it implies --chat"),
            Argument("--tokens", type=int, default=200, metavar="N", help="at most this many; default: 200"),
            Argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token; default: 0.7"),
            Argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens"),
            Argument("--seed", type=int, default=0, help="of the random draws; default: 0"),
        ),
        Settings.CHANGES,
        ignores=_OF_RANKS,
        bare_word_is="--prompt ",
    ),
    Command(
        "export",
        "write a model that transformers loads",
        "models.export",
        (
            Argument("run", metavar="RUN", help="a run's folder or name"),
            Argument("dir", metavar="DIR", help="a new or empty folder"),
            _STEP,
            Argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the weights; default: fp32"),
            _flag("--no-compare", help="do not load it in transformers, to compare its tokens and logits"),
        ),
    ),
    Command(
        "average",
        "make a model that is the mean of checkpoints",
        "models.average",
        (
            Argument("runs", metavar="RUN", nargs="+", help="runs, or the folders of checkpoints"),
            Argument("--steps", metavar="A,B", help="those checkpoints of each run"),
            Argument("--last", type=int, metavar="K", help="each run's newest; default: 3 of one run, 1 of several"),
            Argument("--out", metavar="NAME", help="a name beside the first run, or a path"),
        ),
    ),
)

_ANALYSIS = (
    Command(
        "check",
        "test the machines and kernels for a run, before it is launched",
        "analysis.check",
        settings=Settings.COMPOSED,
        ignores=("check.enabled", "launch.detach"),
    ),
    Command(
        "plan",
        "say whether a run fits in GPU memory, and how long it will take, or what a budget buys",
        "analysis.plan",
        settings=Settings.COMPOSED,
        sections=("plan", "auto"),
        ignores=("run", "wandb", "log", "profile", "forecast", "health", "seed"),
    ),
    Command(
        "forecast",
        "give the loss of any size and length, or the best size for a budget",
        "analysis.forecast",
        (
            Argument("table", metavar="TABLE_OR_STUDY", help="a ladder, or a CSV of parameters, tokens and loss"),
            Argument("--parameters", type=count, metavar="N", help="as 7e9 or 7B; default: those of a ladder's target"),
            Argument("--tokens", type=count, metavar="D", help="as 140e9 or 140B; default: those of a ladder's target"),
            Argument("--flops", type=count, metavar="C", help="a budget of 6 N D; alone, it asks for the best size"),
            Argument("--parameters-column", metavar="COLUMN", help="the column of parameters, if it is not obvious"),
            Argument("--tokens-column", metavar="COLUMN", help="the column of tokens, if it is not obvious"),
            Argument(
                "--loss", "--loss-column", metavar="COLUMN", help="the column of final loss, if it is not obvious"
            ),
            _ENCODING,
        ),
    ),
    Command(
        "spikes",
        "find the loss spikes and divergences in a loss curve",
        "analysis.spikes",
        (
            Argument("file", metavar="FILE", help="a run, a CSV or JSON Lines file, or a trainer_state.json"),
            Argument("--step", metavar="COLUMN", help="the column of steps, if it is not obvious"),
            Argument("--loss", metavar="COLUMN", help="the column of training loss, if it is not obvious"),
            Argument("--grad-norm", metavar="COLUMN", help="the column of gradient norms, if it is not obvious"),
            Argument("--warmup", type=int, metavar="STEP", help="the warm-up's last step; default: about 2%%"),
            _ENCODING,
        ),
    ),
    Command(
        "bench",
        "time the training step beside transformers' Llama",
        "analysis.bench",
        settings=Settings.COMPOSED,
        sections=("bench",),
        ignores=(
            *("run", "wandb", "checkpoint", "profile", "forecast"),
            *("train.stop_after", "eval.task", "eval.sample_", "launch.detach"),
        ),
    ),
)

_STUDIES = tuple(_study(kind) for kind in KINDS.values())
COMMANDS = {command.name: command for command in (*_TRAINING, *_STUDIES, *_WATCHING, *_USING_A_MODEL, *_ANALYSIS)}

# How `widthwise --help` lists them.
BY_JOB = {
    "Train": ("train", "resume", "branch", "prepare", "node"),
    "Plan a big run": ("auto", "plan", "check", "sweep", "ladder", "forecast", "critical-batch"),
    "Try an idea": ("compare", "mix", "ablate", "coord-check", "transfer", "bench"),
    "Watch and manage": ("runs", "logs", "stop", "dashboard", "report", "spikes", "clean", "upload", "workspace"),
    "Use a model": ("eval", "sample", "export", "average"),
}
_HELP_WIDTH = 100

# Every command whose settings are composed takes these too.
COMPOSING = (
    Argument("--cfg", "-c", choices=["job"], help="print the config that would be used, and do nothing"),
    Argument("--resolve", action="store_true", help=argparse.SUPPRESS),  # Hydra's flag; --cfg always resolves
    Argument("--config-dir", "-cd", metavar="DIR", help="your own groups and config files"),
    Argument("--config-name", "-cn", metavar="NAME", help="a config file in that folder"),
)


def arguments_of(command: Command) -> tuple[Argument, ...]:
    return (*COMPOSING, *command.arguments) if command.settings is Settings.COMPOSED else command.arguments


def _commands_by_job() -> str:
    indent = " " * (4 + max(map(len, COMMANDS)))
    lines = []
    for job, names in BY_JOB.items():
        lines += ["", f"{job}:"]
        for name in names:
            first = f"  {name}".ljust(len(indent))
            lines += textwrap.wrap(COMMANDS[name].summary, _HELP_WIDTH, initial_indent=first, subsequent_indent=indent)
    return "\n".join(lines)


def build_parser(kind: type[argparse.ArgumentParser] = argparse.ArgumentParser) -> argparse.ArgumentParser:
    """It leaves the overrides unparsed, for `parse_known_args` to return."""
    parser = kind(
        prog="widthwise",
        usage="%(prog)s [--json] COMMAND [ARGUMENTS] [KEY=VALUE ...]",
        description=f"Train language models on sharded ranks. Settings are Hydra overrides.\n{_commands_by_job()}",
        epilog="`widthwise COMMAND --help` gives a command's arguments, and `widthwise train --cfg job` every key.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document; progress goes to stderr")
    subparsers = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, prog="widthwise", help="one of those above"
    )
    for command in COMMANDS.values():
        own = subparsers.add_parser(command.name, description=command.summary, allow_abbrev=False)
        own.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document")
        if command.settings is Settings.COMPOSED:
            own.epilog = "Settings follow as Hydra overrides, such as model=124m optim.lr=0.002."
        for argument in arguments_of(command):
            own.add_argument(*argument.names, **argument.details)
    return parser
