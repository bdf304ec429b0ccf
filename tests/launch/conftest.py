import pytest

from widthwise.launch.studies import trials
from widthwise.trainer.loop import Trainer
from widthwise.trainer.parallel.world import World


@pytest.fixture
def in_process(monkeypatch):
    """Trials are real runs, but in this process, which saves starting one for each."""

    class Job:
        def __init__(self, folder, *_, **__):
            self.folder = folder

        def run(self):
            Trainer(self.folder.config(), self.folder, World()).run()
            return self.folder.summary()

    monkeypatch.setattr(trials, "Job", Job)
