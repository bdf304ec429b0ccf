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
    def __init__(self, folder: RunFolder, record: Recorder, world: World) -> None:
        self._folder, self._record, self._world = folder, record, world
        self.recovery = Recovery(**self._from_main(asdict(folder.recovery())))
        lineage = lineage_of(folder.path)
        self.branched_at = lineage.step if lineage else None

    def _from_main(self, value: Any) -> Any:
        return json.loads(self._world.gather_bytes(json.dumps(value).encode() if self._world.is_main else b"")[0])

    def steps(self) -> list[int]:
        return self._from_main(self._folder.checkpoint_steps())

    def decide(self, recovery: Recovery) -> None:
        """Written before it is acted on, so that a kill at any later moment leads to the same run."""
        self.recovery = recovery
        if self._world.is_main:
            self._folder.write_recovery(recovery)

    def drop_abandoned(self) -> None:
        if (back_to := self.recovery.back_to) is not None:
            for place in ("milestones", "checkpoints") if self._world.is_main else ():
                for step, path in self._folder.saved_in(place).items():
                    if step > back_to:
                        delete_checkpoint_folder(path)
            self.decide(replace(self.recovery, back_to=None))

    def newest_whole(self) -> int | None:
        """The step to load, or None to begin from the run's origin. Damaged checkpoints are named and set aside."""
        self.drop_abandoned()
        steps, damaged = self.steps(), []
        found = None
        for step in reversed(steps):
            path = self._folder.checkpoint(step)
            if not (problem := Checkpoint(path).corruption(self._world)):
                found = step
                break
            damaged.append(step)
            self._record.event("damaged_checkpoint", step, f"{path.name} is corrupt: {problem}", alert=True)
        if found is None and any(steps):
            raise RunError("every checkpoint is corrupt; `widthwise resume RUN --from-step 0` starts over")
        for step in damaged if self._world.is_main else ():
            self._folder.set_aside_checkpoint(step, "damaged")
        return found
