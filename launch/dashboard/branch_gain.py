"""Whether a branch has helped: its validation loss now, beside the one that it began from."""

from ...trainer.run.lineage import Lineage
from ...trainer.run.lines import Row
from ..health.history import History

# With a change to one of these, the parent's validation losses are of other text, or of text that is cut otherwise.
_CHANGE_THE_MEASURE = ("data.", "model.seq_len", "eval.tokens")


def _loss_before(lineage: Lineage, history: History) -> tuple[float, str] | None:
    """The validation loss that the branch began from, on the branch's own measure, and where that was."""
    if own := history.last_event("initial_loss"):
        return own["val_loss"], "at the branch"
    if any(key.startswith(_CHANGE_THE_MEASURE) and key != "data.cache" for key in lineage.changes):
        return None
    rows: list[Row] = [row for row in lineage.curve if row.get("val/loss") is not None]
    if not rows:
        return None
    step = rows[-1]["step"]
    where = "at the branch" if step == lineage.step else f"at step {step:,}, before the branch"
    return rows[-1]["val/loss"], where


def branch_gain(lineage: Lineage, history: History, has_finished: bool) -> str:
    """That comparison, as a sentence."""
    before = _loss_before(lineage, history)
    own = [row for row in history.validations if row["step"] > lineage.step]
    if not before:
        return "Cannot tell whether it helped: there is no validation loss of the same text from before the branch."
    loss, where = before
    if not own:
        return f"The validation loss was {loss:.3f} {where}, and has not been measured since."
    now = own[-1]["val/loss"]
    when = "at the end" if has_finished else "now"
    change = f"{abs(now - loss):.3f} {'lower' if now < loss else 'higher'}"
    return f"The validation loss was {loss:.3f} {where}, and is {now:.3f} {when}: {change}."
