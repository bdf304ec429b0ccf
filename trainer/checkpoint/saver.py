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
from .staging import Part, Staging, tensors_to_write, write


class Saver:
    """Copies the state to host memory, and writes it while training goes on. One save at a time."""

    def __init__(self, folder: RunFolder, keep: int, world: World) -> None:
        self._folder = folder
        self._keep = keep
        self._world = world
        self._writer = ThreadPoolExecutor(1, "checkpoint", initializer=world.claim_device)
        self._staging = Staging(world.device)
        self._pending: Future[None] | None = None

    def start(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any], spare: Collection[int]) -> None:
        """Begin a save. Once it is whole, old checkpoints are deleted, but for the steps in `spare`."""
        self.wait()
        parts = self._staging.copy(tensors_to_write(tensors, self._world))
        self._pending = self._writer.submit(self._write, step, parts, state, spare)

    def wait(self) -> None:
        """Block until the save in hand is whole, or raise why it failed."""
        pending = self._pending
        self._pending = None
        if pending:
            with phase.during(phase.Phase.SAVING):
                pending.result()

    def check(self) -> None:
        """Raise if the save in hand has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def _write(self, step: int, parts: dict[str, Part], state: dict[str, Any], spare: Collection[int]) -> None:
        """Write the checkpoint, in the writer's thread. In a milestone, `state["milestone"]` says what is kept."""
        self._staging.wait()
        if state.get("milestone") == "weights":
            self._write_weights_milestone(step, parts, state)
        self._publish(step, Checkpoint(self._folder.checkpoint(step)), parts, state, spare)

    def _write_weights_milestone(self, step: int, parts: dict[str, Part], state: dict[str, Any]) -> None:
        path = self._folder.path / "milestones" / self._folder.checkpoint(step).name
        if self._world.is_main and path.exists():  # a restart has come to this step again
            delete_checkpoint_folder(path)
        weights = {name: part for name, part in parts.items() if name.startswith("model/")}
        self._publish(step, Checkpoint(path), weights, {"progress": state["progress"], "weights_only": True})

    def _publish(
        self,
        step: int,
        final: Checkpoint,
        parts: dict[str, Part],
        state: dict[str, Any],
        spare: Collection[int] | None = None,
    ) -> None:
        """Write one checkpoint's folder, or raise on all ranks. With `spare`, old checkpoints are then deleted."""
        # Each rank writes its shard, and tells the others how that went.
        draft = final.draft()
        own_receipt = self._write_shard(draft, parts)
        receipts: dict[str, Any] = {}
        for receipt in self._world.gather_bytes(json.dumps(own_receipt).encode()):
            receipts |= json.loads(receipt)
        failure = receipts.get("error", "")

        # If all went well, rank 0 completes the folder.
        if self._world.is_main:
            if not failure:
                try:
                    final.publish(receipts, state)
                    if spare is not None:
                        self._delete_old(spare)
                except OSError as error:
                    failure = str(error)
            shutil.rmtree(draft.path, ignore_errors=True)

        # All ranks take rank 0's word for the outcome.
        failure = self._world.gather_bytes(failure.encode())[0].decode()
        if failure:
            raise RunError(
                f"the checkpoint of step {step} could not be written: {failure}. Earlier checkpoints are "
                f"intact. Free space in {final.path.parent} or lower checkpoint.keep, then resume."
            )

    def _write_shard(self, draft: Checkpoint, parts: dict[str, Part]) -> dict[str, Any]:
        """Write this rank's file, if it has one. Return its fingerprint under its name, or a reason under "error"."""
        try:
            draft.path.mkdir(parents=True, exist_ok=True)
            if not parts:
                return {}
            path = draft.shard(self._world.rank)
            return {path.name: write(path, parts)}
        except OSError as error:
            return {"error": str(error)}

    def _delete_old(self, spare: Collection[int]) -> None:
        for step in self._folder.checkpoint_steps()[: -self._keep]:
            if step not in spare and not self._is_milestone(step):
                self._folder.delete_checkpoint(step)

    def _is_milestone(self, step: int) -> bool:
        """Whether that checkpoint calls itself a milestone. Its word outlives a change of checkpoint.keep_every."""
        try:
            return Checkpoint(self._folder.checkpoint(step)).state().get("milestone") == "full"
        except (FileNotFoundError, ValueError):
            return False
