"""Which checkpoint a run goes on from, after a start, a restart or a rewind.

Rank 0 alone reads and changes the folder's listing and recovery.json, and tells the others.
"""

import json
from dataclasses import asdict, replace
from typing import Any

from ..errors import RunError
from ..parallel.world import World
from ..run.folder import RunFolder, delete_checkpoint_folder
from ..run.lineage import lineage_of
from ..run.recorder import Recorder
from ..run.recovery import Recovery
from . import Checkpoint


class History:
    """A run's checkpoints, and what its rewinds have decided. All ranks call its methods together."""

    def __init__(self, folder: RunFolder, record: Recorder, world: World) -> None:
        self._folder = folder
        self._record = record
        self._world = world
        self.recovery = Recovery(**self._from_main(asdict(folder.recovery())))
        lineage = lineage_of(folder.path)
        self.branched_at = lineage.step if lineage else None  # the parent's step, if this run is a branch

    def _from_main(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank. It travels as JSON."""
        own = json.dumps(value).encode() if self._world.is_main else b""
        return json.loads(self._world.gather_bytes(own)[0])

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, from the oldest."""
        return self._from_main(self._folder.checkpoint_steps())

    def decide(self, recovery: Recovery) -> None:
        """Store a decision before it is acted on, so that a kill at any later moment leads to the same run."""
        self.recovery = recovery
        if self._world.is_main:
            self._folder.write_recovery(recovery)

    def drop_abandoned(self) -> None:
        """If a rewind has been decided, delete what was saved after the step that it goes back to."""
        back_to = self.recovery.back_to
        if back_to is None:
            return
        if self._world.is_main:
            for place in ("milestones", "checkpoints"):
                for step, path in self._folder.saved_in(place).items():
                    if step > back_to:
                        delete_checkpoint_folder(path)
        self.decide(replace(self.recovery, back_to=None))

    def newest_whole(self) -> int | None:
        """Return the step to load, or None to begin from the run's origin. Damaged checkpoints are set aside."""
        self.drop_abandoned()
        steps = self.steps()
        newest = None
        damaged = []
        for step in reversed(steps):
            path = self._folder.checkpoint(step)
            problem = Checkpoint(path).corruption(self._world)
            if not problem:
                newest = step
                break
            damaged.append(step)
            self._record.event("damaged_checkpoint", step, f"{path.name} is corrupt: {problem}", alert=True)

        # Step 0 can be made again. Starting over after any later step is for the user to decide.
        if newest is None and any(step > 0 for step in steps):
            raise RunError("every checkpoint is corrupt; `widthwise resume RUN --from-step 0` starts over")
        if self._world.is_main:
            for step in damaged:
                self._folder.set_aside_checkpoint(step, "damaged")
        return newest
