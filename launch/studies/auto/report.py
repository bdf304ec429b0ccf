"""What `widthwise auto` says: what it will spend, and its answer, in the terminal and as one page."""

import html
from pathlib import Path
from typing import Any

from ....trainer import files
from ...dashboard import figures
from ...dashboard.findings import finding
from ...terminal.output import format_duration, printable
from ...tools.budget.budget import Budget
from ...tools.budget.choices import describe_choices
from ...tools.budget.design import Design
from ...views.plot_page import plot_html

Result = dict[str, Any]
_STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:70em;margin:2em auto;padding:0 1em;color:#1f2937}"
    "table{border-collapse:collapse}td,th{text-align:left;vertical-align:top;padding:.4em 1em .4em 0;"
    "border-top:1px solid #e5e7eb}pre{background:#f3f4f6;padding:.8em;overflow:auto}"
)


def spending_lines(spending: Result, budget: Budget, target: Design) -> list[str]:
    def part(flops: float) -> str:
        return f"{budget.in_words(flops)} ({flops / budget.flops:.1%})"

    total = budget.in_words(budget.flops) + ("" if budget.asked.flops else f", or about {budget.flops:.3g} FLOPs")
    sweep = f"{part(spending['sweep'])}: {spending['sweep_trials']} trials; "
    sweep += f"up to {part(spending['sweep_at_most'])} if the best learning rate is at an edge"
    longest = spending["longest_run"] * budget.launch.ranks / budget.speed / budget.asked.nproc
    lines = [
        f"Budget         {total}",
        f"Sweep          {sweep if spending['sweep_trials'] else 'none, since you set optim.lr'}",
        f"Ladder         {part(spending['ladder'])}: {spending['ladder_runs']} runs; the longest takes "
        f"{format_duration(longest)} or more" + (", which a higher auto.nproc shortens" if longest > 3600 else ""),
        f"Target         {part(target.cost)}: about {target.config.model.parameters:.2g} parameters and "
        f"{target.tokens:.2g} tokens" + (", which is all that the corpus allows" if target.limit == "corpus" else ""),
    ]
    slower = "Small runs use a device less well, so the studies take longer than their FLOPs say."
    return lines if budget.asked.flops else [*lines, " " * 15 + slower]


def _words(result: Result) -> list[str]:
    return finding({"kind": "auto", "result": result})


def write_page(path: Path, result: Result) -> Result:
    """Returns the result's entry for it, or nothing if no target was chosen."""
    if "config" not in result:
        return {}
    first, *rest = map(html.escape, _words(result))
    rows = (
        "<tr><th>{}</th><td>{}</td><td>{}</td></tr>".format(*map(html.escape, choice.values()))
        for choice in result["choices"]
    )
    plots = figures.of_auto(files.finite(result))
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(path.name)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h2>{first}</h2>',
        *(f"<p>{words}</p>" for words in rest),
        f"<pre>{html.escape(result['command'])}</pre><table>{''.join(rows)}</table>",
        *(plot_html(plot, full_html=False, include_plotlyjs=not number) for number, plot in enumerate(plots)),
        f"<h3>target.yaml</h3><pre>{html.escape((path / 'target.yaml').read_text('utf-8'))}</pre></html>",
    ]
    files.write_text(path / "auto.html", "\n".join(parts))
    return {"page": str(path / "auto.html")}


def describe_auto(result: Result) -> str:
    if result.get("dry_run"):
        notes = [f"warning: {note}" for note in result["notes"]]
        last = (
            "This was a dry run: no data was read and nothing was trained. The corpus, the studies and a measured "
            "speed may change these choices."
        )
        return "\n".join([*result["spending"]["lines"], "", describe_choices(result["choices"]), "", *notes, last])
    if "config" not in result:
        return f"{result['message']}\nThe trials are in {result['dir']}"
    lines = [describe_choices(result["choices"]), "", *_words(result), ""]
    return printable("\n".join([*lines, f"Page           {result['page']}", f"Launch         {result['command']}"]))
