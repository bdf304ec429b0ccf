import pytest

from widthwise._src.launch.studies.base import study
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World


@pytest.fixture
def in_process(monkeypatch):
    """Trials are real runs, but in this process, which saves starting one for each."""

    class Job:
        def __init__(self, folder, *_, **__):
            self.folder = folder

        def run(self):
            Trainer(self.folder.config(), self.folder, World()).run()
            return self.folder.summary()

    monkeypatch.setattr(study, "Job", Job)
