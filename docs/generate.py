"""`python docs/generate.py`: writes the two reference pages that come from the code. A test holds them to it."""

import argparse
import re
from pathlib import Path

from widthwise._src.launch.cli.command import Settings
from widthwise._src.launch.cli.table import BY_JOB, COMMANDS, COMPOSING
from widthwise._src.launch.config.hydra_calls import CONF
from widthwise._src.launch.config.limits import LIMITS
from widthwise._src.trainer.config import Trait, keys_with

REFERENCE = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by docs/generate.py. Change the code, and run that. -->"
KEY_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+):\s*(?P<value>[^#]*?)\s*(# (?P<meaning>.*))?")
SETTINGS = {
    Settings.NONE: "",
    Settings.CHANGES: "`KEY=VALUE` words change the stored settings.",
    Settings.COMPOSED: "It takes [settings](keys.md), and the [options for config files](#config-files).",
}


def cell(text):
    """Text for a table, with each mention of a reference page as a link."""
    text = text.replace("|", "\\|").replace("<", "&lt;").replace("%%", "%").replace("*", "\\*")
    return re.sub(r"docs/reference/([\w-]+)\.md", r"[\1](\1.md)", text)


def arguments_table(arguments):
    rows = ["", "| Argument | Is |", "|---|---|"]
    for argument in arguments:
        details = argument.details
        if details.get("help") == argparse.SUPPRESS:
            continue
        value = details.get("metavar") or "\\|".join(details.get("choices", ()))
        if not value and "action" not in details:
            value = argument.keyword.upper()
        typed = f"{', '.join(argument.names)} {value}".strip() if argument.is_option else value
        rows.append(f"| `{typed}` | {cell(details['help'])} |")
    return rows if arguments else []


def commands_page():
    lines = ["# Commands", "", NOTICE, ""]
    lines += [
        "Every command takes `--json`, which prints one JSON document, and is also a [Python function](python.md).",
        "A mistake in the request exits with 2. A failed run, a failed check or a study with no answer exits with 1.",
    ]
    for job, names in BY_JOB.items():
        lines += ["", f"## {job}"]
        for command in map(COMMANDS.get, names):
            summary = f"{command.summary[0].upper()}{command.summary[1:]}."
            own = (
                f"Its own keys are under [`{command.sections[0]}`](keys.md#{command.sections[0]})."
                if command.sections
                else ""
            )
            lines += [
                "",
                f"### `widthwise {command.name}`",
                "",
                *filter(None, (summary, SETTINGS[command.settings], own)),
            ]
            lines += arguments_table(command.arguments)
    return [*lines, "", "## Config files", *arguments_table(COMPOSING)]


def key_row(key, line):
    limit = LIMITS.get(key)
    most = (
        f"{limit:,}" if isinstance(limit, int) and limit < 10**9 else f"{limit:.2g}" if isinstance(limit, int) else ""
    )
    on_resume = "yes" if key in keys_with(Trait.RESUME) else ""
    if on_resume and key.startswith("data."):
        on_resume = "if the tokens stay the same"
    return f"| `{key}` | `{line['value']}` | {cell(line['meaning'] or '')} | {most} | {on_resume} |"


def keys_page():
    header = ["", "| Key | Default | Meaning | At most | `resume` may change it |", "|---|---|---|---|---|"]
    lines = ["# Keys", "", NOTICE, ""]
    lines += ["Set a key as `KEY=VALUE`, or in a [config file](training.md#configs). A group sets several:", ""]
    lines += ["| Group | Choices |", "|---|---|"]
    for group in sorted(path for path in CONF.iterdir() if any(path.glob("*.yaml"))):
        lines.append(f"| `{group.name}` | {', '.join(f'`{path.stem}`' for path in sorted(group.glob('*.yaml')))} |")
    lines += ["", "## Without a section", *header]

    section = None
    for line in filter(None, map(KEY_LINE.fullmatch, (CONF / "config.yaml").read_text().splitlines())):
        if line["name"] == "defaults":
            continue
        if line["indent"]:
            lines.append(key_row(f"{section}.{line['name']}", line))
        elif line["value"]:
            lines.append(key_row(line["name"], line))
        else:
            section = line["name"]
            about = ["", f"{cell(line['meaning'])[0].upper()}{cell(line['meaning'])[1:]}."] if line["meaning"] else []
            lines += ["", f"## `{section}`", *about, *header]
    return lines


def pages():
    """Each page's text, by its path."""
    return {
        REFERENCE / name: "\n".join(lines) + "\n"
        for name, lines in (("commands.md", commands_page()), ("keys.md", keys_page()))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
