"""Tells a person, through Apprise, at the addresses in WIDTHWISE_NOTIFY. They hold secrets, so nothing shows them.

Run as a module, this is the process that sends one message, so that a slow server holds up nothing.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ..processes import deaf_to, python_module
from ..stored.study_folder import is_trial
from ..terminal.output import printable, say

VARIABLE = "WIDTHWISE_NOTIFY"
_WAIT_SECONDS, _LIFE_SECONDS = 20, 120
_PAUSES = (0, 3, 10)
# Chat services obey <!channel>, <@user>, <address|label> and @everyone, even in plain text.
_MARKUP = re.compile(r"<(?=[!@#]|\w+:)|(?<!\w)@(?=\w)")


def _targets() -> Any:
    import apprise

    logging.getLogger("apprise").disabled = True
    targets = apprise.Apprise(asset=apprise.AppriseAsset(app_id="Widthwise", image_url_mask="", image_url_logo=""))
    for number, address in enumerate(os.environ[VARIABLE].split(), 1):
        if not targets.add(address):
            raise UserError(
                f"address {number} of {VARIABLE} is not one that Apprise knows; write it as slack://..., "
                "mailtos://..., or jsons://HOST/PATH for a webhook"
            )
    return targets


def require_usable() -> None:
    """Refuse an address that Apprise does not know, before there is anything to tell."""
    if os.environ.get(VARIABLE, "").strip():
        _targets()


class Sending:
    """A message that is on its way. With no process, there was nothing to send."""

    def __init__(self, process: "subprocess.Popen[bytes] | None" = None) -> None:
        self._process = process
        self._deadline = time.monotonic() + _WAIT_SECONDS

    def wait(self) -> None:
        """Call this before the job ends, since Slurm then kills what it has left behind."""
        if not self._process:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, self._deadline - time.monotonic()))
        if self._process.returncode != 0:
            say(f"warning: a message to {VARIABLE} was not delivered")


def send(folder: RunFolder, what: str, details: str) -> Sending:
    """Begin to send that the run or study in `folder` has done `what`. A trial is quiet: its study speaks for it."""
    if not os.environ.get(VARIABLE, "").strip() or is_trial(folder):
        return Sending()
    texts = [f"Widthwise: {folder.path.name} {what}".replace("\n", " "), f"{details[:2000]}\n{folder.path}"]
    message = json.dumps([_MARKUP.sub("\\g<0>\u200b", printable(text)) for text in texts])
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    try:
        command = [*deaf_to("USR1", "TERM", "HUP"), *python_module(__name__, message)]
        return Sending(subprocess.Popen(command, start_new_session=True, **quiet))
    except OSError:
        return Sending()


def _deliver(title: str, body: str) -> bool:
    signal.alarm(_LIFE_SECONDS)
    left = list(_targets())
    for pause in _PAUSES:
        time.sleep(pause if left else 0)
        left = [target for target in left if not _notified(target, title, body)]
    return not left


def _notified(target: Any, title: str, body: str) -> bool:
    import apprise

    return bool(apprise.Apprise(target).notify(title=title, body=body, body_format=apprise.NotifyFormat.TEXT))


if __name__ == "__main__":
    sys.exit(0 if _deliver(*json.loads(sys.argv[1])) else 1)
