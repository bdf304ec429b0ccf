"""What a running job asks of Slurm about itself. From a container, the batch script asks on its behalf.

The job leaves a verb in a file, and the script, which is outside, runs the one command that it has for that verb.
"""

import os
import shlex
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal

from .....trainer import files
from . import commands

VARIABLE = "WIDTHWISE_RELAY"  # names the file of the question; the answer's has ".answer" after that
SCRIPT = "logs/job.sh"  # in the run folder
_ANSWER_SECONDS = 60

Verb = Literal["show", "requeue", "exclude", "renew"]


def ask(verb: Verb, job: str, nodes: str = "", folder: Path = Path()) -> str:
    """Show this job, requeue it, requeue it without `nodes`, or submit the script in `folder` to follow it."""
    if question := os.environ.get(VARIABLE):
        return _ask_the_script(Path(question), verb, nodes)
    match verb:
        case "show":
            return commands.ask_once("scontrol", "show", "job", job)
        case "requeue":
            return commands.ask_once("scontrol", "requeue", job)
        case "exclude":  # Slurm takes that only for a waiting job, and the requeue ends this process
            return commands.ask_once("scontrol", script=f"requeue {job}\nupdate JobId={job} ExcNodeList={nodes}\n")
        case "renew":
            options = ("--parsable", f"--dependency=afterany:{job}", *([f"--exclude={nodes}"] if nodes else []))
            return commands.ask_once("sbatch", *options, str(folder / SCRIPT), env=commands.inherited_environment())


def shell_lines(folder: Path) -> list[str]:
    """Defines `relaying COMMAND`, which runs that command and meanwhile does what `ask` does without a container."""
    script = shlex.quote(str(folder / SCRIPT))
    kept = "|".join(commands.WHERE_SLURM_IS)
    return [
        "",
        "# The job may not see Slurm's commands, so it asks for these through a file.",
        f"export {VARIABLE}={shlex.quote(str(folder / '.relay'))}",
        f'rm -f "${VARIABLE}"',
        "answer() (",
        "  trap '' USR1 TERM",
        f'  read -r id verb nodes <"${VARIABLE}"; rm "${VARIABLE}"',
        "  job=$SLURM_JOB_ID",
        f"  for name in ${{!SLURM_@}}; do case $name in {kept}) ;; *) unset $name ;; esac; done",
        "  case $verb in",
        "    show) scontrol show job $job ;;",
        "    requeue) scontrol requeue $job ;;",
        """    exclude) printf 'requeue %s\\nupdate JobId=%s ExcNodeList=%s\\n' $job $job "$nodes" | scontrol ;;""",
        f'    renew) sbatch --parsable --dependency=afterany:$job ${{nodes:+--exclude="$nodes"}} {script} ;;',
        "  esac",
        '  echo "$id $?"',
        ")",
        "relaying() {",
        '  "$@" &',
        "  while kill -0 $! 2>/dev/null; do",
        f'    if [ -e "${VARIABLE}" ]; then answer &>"${VARIABLE}.answer"; else sleep 0.5; fi',
        "  done",
        "  wait $!",
        "}",
    ]


def _ask_the_script(question: Path, verb: Verb, nodes: str) -> str:
    name = uuid.uuid4().hex  # which the answer ends with, before the command's exit code
    files.write_text(question, f"{name} {verb} {nodes}\n")
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            said, _, code = Path(f"{question}.answer").read_text(errors="replace").partition(name)
            if code.endswith("\n"):
                commands.require_success(int(code), said)
                return said
        time.sleep(0.1)
    raise commands.SilentError("the job's script did not answer for Slurm")
