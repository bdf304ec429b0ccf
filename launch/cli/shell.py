"""The `widthwise` program: words in; text or JSON, and an exit code, out."""

import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr

from ...trainer.errors import RunError, UserError
from ...trainer.files import finite
from ..terminal.output import forgiving_stderr, say, show
from .table import build_parser

_MISTAKE, _FAILURE, _INTERRUPTED = 2, 1, 130
_RETRY = os.EX_TEMPFAIL


def _restart_in_utf_8() -> None:
    """Under an ASCII locale, Python garbles every accent in an argument or a path. The job's processes inherit this."""
    os.environ["PYTHONUTF8"] = "1"
    os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.getfilesystemencoding() == "ascii":
        _restart_in_utf_8()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a corpus may hold characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    args, overrides = parser.parse_known_args(words)
    if unknown := [word for word in overrides if word.startswith("-")]:
        hint = "; a config file is -cd FOLDER -cn NAME" if unknown[0].startswith("--config") else ""
        parser.error(f"unknown option {unknown[0]}; settings are written KEY=VALUE, with no dashes{hint}")
    from .dispatch import dispatch  # only now, so that --help is instant

    try:
        with redirect_stderr(forgiving_stderr()):
            outcome = dispatch(args, tuple(overrides), words)
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        if args.json:
            show(json.dumps({"error": str(error)}))
        return _FAILURE if isinstance(error, RunError) else _MISTAKE
    except KeyboardInterrupt:
        say("interrupted")
        return _INTERRUPTED
    if outcome.text or outcome.data:
        show(json.dumps(finite(outcome.data), indent=2) if args.json else outcome.text)
    if outcome.should_retry:
        return _RETRY
    return 0 if outcome.succeeded else _FAILURE


if __name__ == "__main__":
    sys.exit(main())
