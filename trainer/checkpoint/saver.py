"""Writes checkpoints in the background, with every rank taking part."""

import json
import shutil
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from ..errors import RunError
from ..parallel.world import World
from ..run import phase
from ..run.folder import RunFolder, delete_checkpoint_folder
from .folder import Checkpoint
from .staging import Part, Staging, share_of, write


class Saver:
    """Copies the state to host memory, and writes it while training goes on. One save at a time."""

    def __init__(self, folder: RunFolder, keep: int, world: World) -> None:
        self._folder, self._keep, self._world = folder, keep, world
        self._writer = ThreadPoolExecutor(1, "checkpoint", initializer=world.claim_device)
        self._staging = Staging(world.device)
        self._pending: Future[None] | None = None

    def start(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any], spare: Collection[int]) -> None:
        """Begin a save. Once it is whole, old checkpoints are deleted, but for the steps in `spare`."""
        self.wait()
        parts = self._staging.copy(share_of(tensors, self._world))
        self._pending = self._writer.submit(self._write, step, parts, state, spare)

    def wait(self) -> None:
        """Block until the save in hand is whole, or raise why it failed."""
        pending, self._pending = self._pending, None
        if pending:
            with phase.during(phase.Phase.SAVING):
                pending.result()

    def check(self) -> None:
        """Raise if the save in hand has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def _write(self, step: int, parts: dict[str, Part], state: dict[str, Any], spare: Collection[int]) -> None:
        """`state["milestone"]` says how the step is kept for good, if it is."""
        self._staging.wait()
        if state.get("milestone") == "weights":
            milestone = self._folder.path / "milestones" / self._folder.checkpoint(step).name
            weights = {name: part for name, part in parts.items() if name.startswith("model/")}
            if self._world.is_main and milestone.exists():  # a restart has come to this step again
                delete_checkpoint_folder(milestone)
            brief = {"progress": state["progress"], "weights_only": True}
            self._publish(step, Checkpoint(milestone), weights, brief)
        self._publish(step, Checkpoint(self._folder.checkpoint(step)), parts, state, spare)

    def _publish(
        self,
        step: int,
        final: Checkpoint,
        parts: dict[str, Part],
        state: dict[str, Any],
        spare: Collection[int] | None = None,
    ) -> None:
        draft = final.draft()
        receipt: dict[str, Any] = {}
        try:
            draft.path.mkdir(parents=True, exist_ok=True)
            if parts:
                path = draft.shard(self._world.rank)
                receipt[path.name] = write(path, parts)
        except OSError as error:
            receipt = {"error": str(error)}
        listed: dict[str, Any] = {}
        for theirs in self._world.gather_bytes(json.dumps(receipt).encode()):
            listed |= json.loads(theirs)
        failure = listed.get("error", "")
        if self._world.is_main:
            try:
                if not failure:
                    final.publish(listed, state)
                if not failure and spare is not None:
                    self._retire(spare)
            except OSError as error:
                failure = str(error)
            shutil.rmtree(draft.path, ignore_errors=True)
        if failure := self._world.gather_bytes(failure.encode())[0].decode():
            raise RunError(
                f"the checkpoint of step {step} could not be written: {failure}. Earlier checkpoints are "
                f"intact. Free space in {final.path.parent} or lower checkpoint.keep, then resume."
            )

    def _retire(self, spare: Collection[int]) -> None:
        for step in self._folder.checkpoint_steps()[: -self._keep]:
            if step not in spare and not self._is_milestone(step):
                self._folder.delete_checkpoint(step)

    def _is_milestone(self, step: int) -> bool:
        """By its own word, so that it outlives a change of checkpoint.keep_every."""
        try:
            return Checkpoint(self._folder.checkpoint(step)).state().get("milestone") == "full"
        except (FileNotFoundError, ValueError):
            return False
