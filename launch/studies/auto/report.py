"""The answer of `auto` in words."""

import re

from ..base.report import Report
from ..kinds import Result
from ..ladder.report import forecast_finding

_DRY_RUN = (
    "This was a dry run: no data was read and nothing was trained. The corpus, the studies and a measured speed may "
    "change these choices."
)


def report(result: Result) -> Report:
    table = None
    if "choices" in result:
        table = [["Choice", "Value", "Reason"], *([*choice.values()] for choice in result["choices"])]
    if result.get("dry_run"):
        # Each line of the spending is a label, spaces, and words.
        facts = dict(re.split(" {2,}", line, maxsplit=1) for line in result["spending"]["lines"])
        return Report([*(f"warning: {note}" for note in result["notes"]), _DRY_RUN], table, facts, has_reasons=True)
    finding = forecast_finding(result)
    if "spent" in result:
        finding.append(result["spent"])
    return Report(finding, table, answered=not result["message"], has_reasons=True)
