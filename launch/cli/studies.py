"""The handler of every kind of study."""

from argparse import Namespace

from ..config.request import Request
from ..studies.kinds import KINDS
from .command import Outcome
from .outcomes import outcome_of_study


def study(args: Namespace, request: Request) -> Outcome:
    kind = KINDS[args.command]
    result = kind.start(request, args.run) if kind.takes_a_run else kind.start(request)
    return outcome_of_study(kind.name, result)
