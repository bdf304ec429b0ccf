"""Each kind of study had its own functions for its words. The product now has one report for each."""

from functools import partial
from typing import Any

from .._src.launch.studies.base.report import as_text, report_of
from .._src.launch.studies.kinds import KINDS

describe_ablation = partial(as_text, "ablate")
describe_check = partial(as_text, "coord-check")
describe_critical = partial(as_text, "critical-batch")
describe_sweep = partial(as_text, "sweep")
describe_transfer = partial(as_text, "transfer")


def finding(saved: dict[str, Any]) -> list[str]:
    """`saved` is a study.json."""
    if not saved.get("result"):
        return ["Not finished."]
    return report_of(saved["kind"], saved["result"]).finding if saved["kind"] in KINDS else ["Finished."]
