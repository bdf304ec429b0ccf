"""The handlers of the commands that start or continue a run. They import no torch."""

from argparse import Namespace

from ...trainer.errors import UserError
from ..config.request import Request
from ..runs import branch as branching
from ..runs import node as as_a_node
from ..runs import resume as resuming
from ..runs import train as training
from ..runs.prepare import describe_corpus, prepare_ahead
from ..stored.find import find_study
from ..studies.resume import resume_study
from ..terminal.output import printable
from ..views.multirun import describe_multirun
from .command import Outcome
from .outcomes import outcome_of_run, outcome_of_study


def train(args: Namespace, request: Request) -> Outcome:
    if not args.multirun:
        return outcome_of_run(training.train(request))
    runs = [outcome_of_run(summary) for summary in training.train_each(request)]
    text = "\n\n".join(f"{' '.join(run.data['overrides'])}\n{run.text}" for run in runs)
    summaries = [run.data for run in runs]
    text = f"{text}\n\n{describe_multirun(summaries)}".rstrip()
    return Outcome({"runs": summaries}, text, all(run.succeeded for run in runs))


def resume(args: Namespace, request: Request) -> Outcome:
    study = find_study(args.run)
    if not study:
        return outcome_of_run(resuming.resume(args.run, request.overrides, args.from_step, args.skip))
    if args.from_step is not None or args.skip:
        raise UserError(f"--from-step and --skip are for a run, and {study.path} is a study")
    return outcome_of_study(study.saved()["kind"], resume_study(study, request.overrides))


def node(args: Namespace, request: Request) -> Outcome:
    summary, should_retry = as_a_node.node(request)
    if should_retry:
        text = f"The run in {summary['dir']} is not over. Run this command again to go on."
        return Outcome(summary | {"retry": True}, printable(text), succeeded=False, should_retry=True)
    return outcome_of_run(summary | {"retry": False})


def branch(args: Namespace, request: Request) -> Outcome:
    overrides, cooldown = request.overrides, args.cooldown
    if isinstance(cooldown, str) and "=" in cooldown:  # the parser has taken an override that follows the bare flag
        overrides = (cooldown, *overrides)
        cooldown = True
    elif isinstance(cooldown, str):
        if not cooldown.isdecimal() or int(cooldown) == 0:
            raise UserError(f"--cooldown takes a count of steps, not {cooldown!r}")
        cooldown = int(cooldown)
    return outcome_of_run(branching.branch(args.run, overrides, args.step, cooldown))


def prepare(args: Namespace, request: Request) -> Outcome:
    result = prepare_ahead(request)
    return Outcome(result, describe_corpus(result))
