"""A two-node Slurm job under random faults must end with an unbroken run's weights and a complete W&B history.

python benchmarks/soak.py TEXT_FILE [FAULTS] [SEED]

It needs root and Slurm, as the tests do, and uses their cluster and their stand-in for W&B's server.
A SIGTERM ends it after the fault in hand, with its checks.
"""

import ctypes
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from cluster import boot_node, flaky_commands, kill_node, processes, run, slurm_cluster
from support import column, identical, ranks_among, stored, tiny, wait_for, widthwise
from wandb_server import Server, stand_in
from widthwise._src.trainer.run.folder import RunFolder

RUN = ("model.depth=1", "train.steps=1000000", "schedule.warmup=20", "checkpoint.every=10", "eval.every=100")
RUN += ("health.max_rewinds=0", "launch.timeout=14", "launch.max_restarts=9")


def server_in(name):
    """A socket stays in the network namespace of the thread that made it."""

    def make():
        with open(f"/run/netns/{name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return Server()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


class Faults:
    """Each public method is one. It returns True if the ranks will start again."""

    def __init__(self, cluster, job, folder, server, scratch, rng):
        (self._name, self._prefix), self._job, self._folder = cluster, job, folder
        self._server, self._scratch, self._rng = server, scratch, rng

    def _signal(self, word, number):
        found = []
        for process in processes(self._name):
            with suppress(psutil.Error):
                found += [process] * (word in " ".join(process.cmdline()[:4]))
        for process in self._rng.sample(found, min(1, len(found))):
            with suppress(psutil.Error):
                process.send_signal(number)

    def _release_if_held(self):
        """Slurm holds a job whose first node has come back without it five times. That takes a person."""
        time.sleep(1)
        if "MaxRequeue" in (reason := run(*self._prefix, "squeue", "-h", "-j", self._job, "-o", "%r")):
            print(f"Released by hand: {reason.strip()}", flush=True)
            run(*self._prefix, "scontrol", "release", self._job)

    def killed_rank(self):
        self._rng.choice(ranks_among(processes(self._name))).kill()
        return True

    def hung_rank(self):
        self._rng.choice(ranks_among(processes(self._name))).suspend()
        return True

    def killed_launcher(self):
        self._signal("-m widthwise.launch.jobs.entry", signal.SIGKILL)
        return True

    def dead_node(self):
        kill_node(self._name, node := self._rng.choice(["n1", "n2"]))
        # Slurm does not miss a job that is under 20 s old, and no real node would be back so soon.
        minutes, seconds = run(*self._prefix, "squeue", "-h", "-j", self._job, "-o", "%M").split(":")[-2:]
        time.sleep(max(3, 23 - 60 * int(minutes) - int(seconds)))
        boot_node(self._prefix, node)
        return True

    def time_limit(self):
        run(*self._prefix, "scancel", "--signal=USR1", self._job)
        return True

    def preemption(self):
        run(*self._prefix, "sbatch", "-p", "urgent", "-N", "2", "-o", "/dev/null", "--wrap", "true")
        return True

    def purged_cache(self):
        shutil.rmtree(self._scratch / "cache")
        return True

    def zeroed_shard(self):
        shard = Path(self._folder.corpus().train.folder, "00000.bin")
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size // 3))
        return True

    def slow_controller(self):
        (self._scratch / "bin" / "scontrol.fails").write_text("twice\n" * 2)

    def hangup(self):
        self._signal("-m widthwise.", signal.SIGHUP)

    def wandb_401(self):
        self._server.refusing = True

    def wandb_accepts_again(self):
        self._server.refusing = False

    def wandb_core_ended(self):
        self._signal("wandb-core", self._rng.choice([signal.SIGTERM, signal.SIGKILL]))

    def wandb_copy_killed(self):
        self._signal("wandb_figures", signal.SIGKILL)


def last_row(folder):
    return (folder.metrics.last_rows() or [{"attempt": -1, "step": 0}])[-1]


def trains(folder, after, restarted, meanwhile=lambda: None):
    """Until it has taken twelve more steps, which hold a checkpoint; in a later launch if `restarted`."""
    if restarted:
        wait_for(lambda: meanwhile() or last_row(folder)["attempt"] > after["attempt"], 400)
    step = last_row(folder)["step"]
    wait_for(lambda: last_row(folder)["step"] > step + 12, 400)


def soak(scratch, text, count=200, seed=0):
    rng, folder, counts = random.Random(seed), RunFolder(scratch / "run"), Counter()
    options = (*RUN, f"data.train={text}", f"data.cache={scratch / 'cache'}")
    enough = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: enough.set())
    kinds = [name for name in vars(Faults) if name[0] != "_" and name != "wandb_accepts_again"]
    with slurm_cluster() as cluster, stand_in(lambda: server_in(cluster[0])) as server:
        typed = {"via": cluster[1], "env": server.environment | {"PATH": flaky_commands(scratch / "bin")}}
        on_slurm = ("launch=slurm", "launch.nodes=2", "wandb.mode=online", f"run.dir={folder.path}")
        job = widthwise("train", *tiny(*options, *on_slurm), **typed)[0]["slurm_id"]
        faults, began = Faults(cluster, job, folder, server, scratch, rng), time.time()
        trains(folder, last_row(folder), True)
        for number in range(count):
            if enough.is_set():
                break
            time.sleep(rng.random() / 2)
            before, kind, at = last_row(folder), rng.choice(kinds), time.time()
            if rng.random() < 0.4:
                faults.wandb_accepts_again()
            trains(folder, before, getattr(faults, kind)(), faults._release_if_held)
            counts[kind] += 1
            print(f"{number + 1} {kind}: {time.time() - at:.0f} s, step {last_row(folder)['step']}", flush=True)
        faults.wandb_accepts_again()
        seconds = time.time() - began
        widthwise("stop", folder.path, **typed)
        uploaded = widthwise("upload", folder.path, **typed)[0]["uploaded"]
    last, unbroken = folder.summary()["step"], RunFolder(scratch / "unbroken")
    widthwise("train", *tiny(*options, "launch.nproc=2", f"train.stop_after={last}", f"run.dir={unbroken.path}"))
    ours = [(row["attempt"], row["step"]) for row in folder.metrics.rows()]
    theirs = [(row["attempt"], row["step"]) for row in server.history() if "train/loss" in row]
    step_seconds = statistics.median(256 / speed for speed in column(folder, "perf/tokens_per_s").values())
    print(dict(counts))
    share = last * step_seconds / seconds
    print(f"{counts.total()} faults, {last:,} steps, {seconds / 60:.0f} min, {share:.1%} of it training")
    print(f"The unbroken run's weights: {identical(stored(folder), stored(unbroken))}")
    print(f"W&B has {len(set(theirs))} of {len(ours)} rows, {len(theirs) - len(set(theirs))} twice; upload: {uploaded}")


if __name__ == "__main__":
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    place = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"In {place}, which stays if the soak breaks off", flush=True)
    soak(place, Path(sys.argv[1]).absolute(), *map(int, sys.argv[2:]))
    shutil.rmtree(place)
