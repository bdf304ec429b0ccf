"""The handlers of the commands that show the dashboard."""

import json
from argparse import Namespace

from ..config.request import Request
from ..dashboard import page
from ..dashboard.server import serve
from ..stored.find import find_folder
from ..terminal.output import show
from .command import Outcome


def dashboard(args: Namespace, request: Request) -> Outcome:
    def say_where(url: str) -> None:
        show(json.dumps({"url": url}) if args.json else f"The dashboard is at {url}  Ctrl-C ends it.")

    serve(args.folder, args.port, say_where)
    return Outcome({}, "")


def report(args: Namespace, request: Request) -> Outcome:
    result = page.report([find_folder(name) for name in args.runs], args.out)
    return Outcome(result, f"The report is {result['out']}")
