"""`widthwise average`: the mean of checkpoints' weights, as a run folder that holds one checkpoint."""

import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from ...trainer import files
from ...trainer.checkpoint import Checkpoint
from ...trainer.checkpoint.folder import fingerprint
from ...trainer.checkpoint.pretrained import whole_sizes
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.recorder import Recorder
from ..runs import origin
from ..stored.ancestry import root_of
from ..stored.checkpoints import model_checkpoints
from ..stored.find import find_run
from ..terminal.output import say

_USUAL_COUNT = 3
_FREE = ("seq_len", "z_loss", "init_from", "max_len", "source")


class _Part(NamedTuple):
    run: RunFolder
    path: Path


def _parts(name: str, steps: list[int] | None, last: int) -> list[_Part]:
    path = Path(name).expanduser().absolute()
    if Checkpoint(path).exists:
        if not (run := RunFolder(path.parent.parent)).holds_run:
            raise UserError(f"{path} is not in a run folder, so its model is unknown")
        return [_Part(run, path)]
    found = model_checkpoints(run := find_run(name), own_line=not steps)
    if missing := [step for step in steps or () if step not in found]:
        raise UserError(f"{run.path} has no checkpoint of step {missing[0]}; --steps can be among {list(found)}")
    trained = [step for step in found if step]
    if not steps and not trained:
        raise UserError(f"{run.path} has no checkpoint after step 0 yet")
    if not steps and len(trained) < last:
        say(f"warning: {run.path.name} has only {len(trained)} of the {last} checkpoints wanted")
    for step in (step for step in steps or () if found[step].parent.name == "finished"):
        say(f"Taking the model that finished at step {step:,}, before the run was extended.")
    return [_Part(run, found[step]) for step in steps or trained[-last:]]


def _require_one_model(runs: list[RunFolder]) -> None:
    first, shape = runs[0], asdict(runs[0].config().model)
    for run in runs[1:]:
        if other := [
            key for key, value in asdict(run.config().model).items() if key not in _FREE and value != shape[key]
        ]:
            raise UserError(f"{run.path.name} and {first.path.name} are different models: model.{other[0]} differs")
        if run.tokenizer().fingerprint != first.tokenizer().fingerprint:
            raise UserError(f"{run.path.name} and {first.path.name} have different tokenizers")
    if len({root_of(run) for run in runs}) > 1:
        say("warning: these runs did not branch from one another, and the mean of unrelated models is usually useless")


def _write_mean(
    sources: list[Checkpoint], sizes: dict[str, torch.Size], final: Checkpoint, state: dict[str, Any]
) -> None:
    """A file for each tensor, so that only one sum and one term are ever in memory."""
    draft, listed = final.draft(), {}
    draft.path.mkdir(parents=True)
    for number, (name, size) in enumerate(sizes.items()):
        total, term = torch.zeros(size), {f"model/{name}": torch.empty(size)}
        for source in sources:
            source.load(term)
            total += term[f"model/{name}"]
        save_file(
            {f"model/{name}": total.div_(len(sources))}, path := draft.shard(number), metadata={f"model/{name}": "0"}
        )
        files.sync(path)
        listed[path.name] = fingerprint(path)
    final.publish(listed, state)


def average(names: list[str], out: str | None, steps: list[int] | None, last: int | None) -> dict[str, Any]:
    if (steps and last is not None) or (last is not None and last < 1):
        raise UserError("give --steps, or --last with a count of 1 or more")
    count = last or (_USUAL_COUNT if len(names) == 1 else 1)
    parts = list(dict.fromkeys(part for name in names for part in _parts(name, steps, count)))
    if len(parts) < 2:
        raise UserError(f"a mean needs two checkpoints or more, and there is only {parts[0].path}")
    _require_one_model(list(dict.fromkeys(part.run for part in parts)))
    first, config = parts[0].run, parts[0].run.config()
    default = first.path.with_name(f"{first.path.name}-mean-{time.strftime('%Y%m%d-%H%M%S')}")
    path = (first.path.parent / out if "/" not in out else Path(out).expanduser().absolute()) if out else default
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is not empty; give another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        sources = [stack.enter_context(origin.held_whole(part.path, part.run.path.parent)) for part in parts]
        progress = max((source.progress() for source in sources), key=lambda one: one.step)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=origin.HELD, dir=path.parent))
        (draft := RunFolder(Path(scratch, "run"))).path.mkdir()
        final = Checkpoint(draft.path / "milestones" / draft.checkpoint(progress.step).name)
        _write_mean(sources, whole_sizes(config.model), final, {"progress": asdict(progress), "weights_only": True})
        draft.write_corpus(first.corpus())
        draft.write_config(replace(config, run=replace(config.run, name=path.name, dir=str(path))))
        about = {"averaged": [str(part.path) for part in parts], "step": progress.step, "tokens": progress.tokens}
        draft.update_summary(status="finished", dir=str(path), steps=progress.step, **about)
        Recorder(draft).event("finished", progress.step, f"the mean of {len(parts)} checkpoints")
        if path.exists():
            path.rmdir()
        shutil.move(draft.path, path)
    return {"dir": str(path), **about}
