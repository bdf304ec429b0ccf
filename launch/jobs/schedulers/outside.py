"""A scheduler that Widthwise does not know, such as Kubernetes. It runs `widthwise node` again where a node is lost."""

from ....trainer.config import LaunchConfig
from ....trainer.run.folder import RunFolder
from ..record import JobRecord
from .base import USUAL_GRACE
from .local import Local

ENGINE = "outside"


class Outside(Local):
    """Its job is a local one, but a lost node only stops the run, and does not fail it."""

    def has_started(self, record: JobRecord) -> bool:
        return record.engine == ENGINE

    def grace_seconds(self, launch: LaunchConfig) -> float:
        return USUAL_GRACE

    def may_requeue_after_fault(self, folder: RunFolder, step: int) -> bool:
        return True
