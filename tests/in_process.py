"""A scheduler whose jobs are real runs in the test's own process. That saves the seconds of starting one."""

from widthwise._src.launch.jobs.record import JobRecord, mark_running
from widthwise._src.launch.jobs.schedulers.local import Local
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World


class InProcess(Local):
    """`trainer` is the class that trains. With None, a job is left as if it were in a queue."""

    def __init__(self):
        self.trainer = Trainer
        self.submitted = []

    def attaches(self, launch):
        return False

    def submit(self, folder):
        self.submitted.append(folder)
        mark_running(folder)
        if self.trainer:
            self.trainer(folder.config(), folder, World()).run()
        return JobRecord()
