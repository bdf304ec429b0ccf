"""A two-node job under random faults must end with an unbroken run's weights and a complete W&B history, unhelped.

python benchmarks/soak.py slurm|ssh TEXT_FILE [FAULTS] [SEED]

`slurm` runs it in bubblewrap under a real Slurm, and `ssh` on hosts with a real sshd. Each has one spare node. It needs
root, as the cluster tests do, and uses their stand-ins for W&B's server and S3.
A SIGTERM ends it after the fault in hand, with its checks.
"""

import ctypes
import logging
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
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
from moto.server import ThreadedMotoServer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import faults
from cluster import boot_node, bubblewrap, flaky_commands, kill_node, processes, run, slurm_cluster, ssh_hosts
from object_store import Gate
from support import byte_ids, column, events, identical, ranks_among, stored, tiny, wait_for, widthwise
from wandb_server import Server, stand_in
from widthwise._src.launch.jobs.record import read_record
from widthwise._src.trainer.data.sources import stores
from widthwise._src.trainer.run.folder import RunFolder

RUN = ("model.depth=1", "train.steps=1000000", "schedule.warmup=20", "checkpoint.every=10", "eval.every=100")
RUN += ("health.max_rewinds=0", "launch.timeout=20", "launch.max_restarts=9", "data.tokenizer=bytes")
ENTRY = "-m widthwise.launch.jobs.entry"
LONGEST_WAIT = 400


class Faults:
    """The faults of any cluster. Each returns True if the ranks will start again.

    A subclass has `namespace` and `prefix`, where the user types; `address`, at which the nodes reach that; `launch`,
    the job's settings; `processes`, those of the nodes; and `hosts_in_use`.
    """

    KINDS = (
        *("killed_rank", "hung_rank", "killed_launcher", "hangup", "purged_cache", "zeroed_shard", "storage_outage"),
        *("wandb_401", "wandb_core_ended", "wandb_copy_killed"),
    )

    def __init__(self, scratch, rng):
        self.scratch, self.rng = scratch, rng
        self.folder = RunFolder(scratch / "run")
        self.wandb = self.gate = None

    def signal(self, word, number, among=None):
        found = []
        for process in among or self.processes():
            with suppress(psutil.Error):
                is_a_shell = process.name() in ("bash", "sh", "srun")  # whose script may name the same program
                found += [process] * (word in " ".join(process.cmdline()[:4]) and not is_a_shell)
        for process in self.rng.sample(found, min(1, len(found))):
            with suppress(psutil.Error):
                process.send_signal(number)

    def killed_rank(self):
        self.rng.choice(ranks_among(self.processes())).kill()
        return True

    def hung_rank(self):
        self.rng.choice(ranks_among(self.processes())).suspend()
        return True

    def killed_launcher(self):
        self.signal(ENTRY, signal.SIGKILL)
        return True

    def hangup(self):
        self.signal("-m widthwise.", signal.SIGHUP)

    def purged_cache(self):
        shutil.rmtree(self.scratch / "cache")
        return True

    def zeroed_shard(self):
        shard = Path(self.folder.corpus().train.folder, "00000.bin")
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size // 3))
        return True

    def storage_outage(self):
        """Until the job has met it, and then for a while."""
        refused = self.gate.refused
        self.gate.is_down = True
        restarts = self.rng.random() < 0.5 and self.killed_rank()
        wait_for(lambda: self.gate.refused > refused, LONGEST_WAIT)
        time.sleep(self.rng.uniform(1, 8))
        self.gate.is_down = False
        return restarts

    def wandb_401(self):
        self.wandb.refusing = True

    def wandb_core_ended(self):
        self.signal("wandb-core", self.rng.choice([signal.SIGTERM, signal.SIGKILL]))

    def wandb_copy_killed(self):
        self.signal("wandb_figures", signal.SIGKILL)

    # A run meets each of these two once: it then has no spare left, and no other kernel.

    def bad_gpu(self):
        order = self.scratch / f"glitch-{self.rng.choice(self.hosts_in_use())}"
        for count in (1, 2):
            order.touch()
            wait_for(lambda count=count: len(events(self.folder, "hardware_fault")) == count, LONGEST_WAIT)
        return True

    def bad_kernel(self):
        (self.scratch / "kernel").touch()
        wait_for(lambda: events(self.folder, "fallback"), LONGEST_WAIT)


class UnderSlurm(Faults):
    KINDS = (*Faults.KINDS, "dead_node", "time_limit", "preemption", "slow_controller")
    address = "127.0.0.1"

    def start(self, held):
        self.namespace, prefix = held.enter_context(slurm_cluster(3))
        self.prefix = [*prefix, "env", f"PATH={flaky_commands(self.scratch / 'bin')}"]
        self.launch = ("launch=slurm", bubblewrap())

    def processes(self):
        return processes(self.namespace)

    def job(self, field):
        return run(*self.prefix, "squeue", "-h", "-j", read_record(self.folder).slurm_id, "-o", field).strip()

    def hosts_in_use(self):
        return run(*self.prefix, "scontrol", "show", "hostnames", self.job("%N")).split()

    def dead_node(self):
        (self.scratch / "bin" / "scontrol.fails").write_text("")
        kill_node(self.namespace, node := self.rng.choice(self.hosts_in_use()))
        # Slurm does not miss a job that is under 20 s old, and no real node would be back so soon.
        minutes, seconds = self.job("%M").split(":")[-2:]
        time.sleep(max(3, 23 - 60 * int(minutes) - int(seconds)))
        boot_node(self.prefix, node)
        return True

    def bad_gpu(self):
        (self.scratch / "bin" / "scontrol.fails").write_text("")
        return super().bad_gpu()

    def time_limit(self):
        run(*self.prefix, "scancel", "--signal=USR1", read_record(self.folder).slurm_id)
        return True

    def preemption(self):
        run(*self.prefix, "sbatch", "-p", "urgent", "-N", "3", "-o", "/dev/null", "--wrap", "true")
        return True

    def slow_controller(self):
        (self.scratch / "bin" / "scontrol.fails").write_text("twice\n" * 2)


class OverSsh(Faults):
    KINDS = (*Faults.KINDS, "dead_host", "cut_cable", "dropped_connection", "shutdown_warning")

    def start(self, held):
        self.hosts = held.enter_context(ssh_hosts("a", "b", "c"))
        self.namespace, self.prefix, self.address = self.hosts.head, self.hosts.prefix, self.hosts.HEAD
        injecting = f"launch.setup=['export {faults.VARIABLE}=on_order']"
        self.launch = ("launch.hosts=[a,b,c]", "launch.detach=true", injecting)

    def processes(self):
        return self.hosts.processes()

    def hosts_in_use(self):
        lines = (self.folder.logs / "job.log").read_text(errors="replace").splitlines()
        return [line for line in lines if line.startswith("Nodes  ")][-1].removeprefix("Nodes  ").split(", ")

    def dead_host(self):
        self.hosts.kill(host := self.rng.choice(self.hosts_in_use()))
        time.sleep(self.rng.uniform(1, 15))
        self.hosts.boot(host)
        return True

    def cut_cable(self):
        self.hosts.plug(host := self.rng.choice(self.hosts_in_use()), "down")
        time.sleep(14)
        self.hosts.plug(host, "up")
        return True

    def dropped_connection(self):
        self.signal("ssh -F", signal.SIGKILL, among=processes(self.namespace))
        return True

    def shutdown_warning(self):
        self.signal(ENTRY, signal.SIGTERM)
        return True


def move_into(namespace):
    """From now on this thread, and all that it starts, is in the network namespace of that file descriptor."""
    assert ctypes.CDLL(None).setns(namespace, 0) == 0


def bucket_with(text, address):
    """Returns the gate before a store that has the text's tokens, as s3://soak/tokens.bin."""
    logging.getLogger("werkzeug").disabled = True
    (store := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    gate = Gate(store.get_host_and_port()[1], address)
    os.environ.update(AWS_ENDPOINT_URL=gate.url, AWS_ACCESS_KEY_ID=gate.key, AWS_SECRET_ACCESS_KEY="secret")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY=f"127.0.0.1,{address}")
    stores.client_for("s3://").makedirs("soak")
    stores.client_for("s3://").pipe("soak/tokens.bin", np.array(byte_ids([text.read_text()[::-1]]), "<u2").tobytes())
    return gate


def last_row(folder):
    return (folder.metrics.last_rows() or [{"attempt": -1, "step": 0}])[-1]


def trains(folder, after, restarted):
    """Until it has taken twelve more steps, which hold a checkpoint; in a later launch if `restarted`."""
    if restarted:
        wait_for(lambda: last_row(folder)["attempt"] > after["attempt"], LONGEST_WAIT)
    step = last_row(folder)["step"]
    wait_for(lambda: last_row(folder)["step"] > step + 12, LONGEST_WAIT)


def inflict(cluster, count):
    """Returns how many faults there were of each kind."""
    rng, folder, counts = cluster.rng, cluster.folder, Counter()
    enough = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: enough.set())
    once = {count // 3: "bad_gpu", 2 * count // 3: "bad_kernel"}
    trains(folder, {"attempt": -1}, True)
    for number in range(count):
        if enough.is_set():
            break
        time.sleep(rng.random() / 2)
        before, kind, at = last_row(folder), once.get(number) or rng.choice(cluster.KINDS), time.time()
        if rng.random() < 0.4:
            cluster.wandb.refusing = False
        trains(folder, before, getattr(cluster, kind)())
        counts[kind] += 1
        print(f"{number + 1} {kind}: {time.time() - at:.0f} s, step {last_row(folder)['step']}", flush=True)
    cluster.wandb.refusing = False
    return counts


def unbroken_run(folder, options):
    """The same steps on two ranks of one machine. It changes its kernel where the broken run had to."""
    unbroken = RunFolder(folder.path.with_name("unbroken"))
    last = folder.summary()["step"]
    changed_at = [event["step"] - 1 for event in events(folder, "fallback")]
    first_stop = f"train.stop_after={(changed_at or [last])[0]}"
    widthwise("train", *tiny(*options, "launch.nproc=2", first_stop, f"run.dir={unbroken.path}"))
    if changed_at:
        widthwise("resume", unbroken.path, "train.avoid=[cpu_attention]", f"train.stop_after={last}")
    return unbroken


def soak(kind, scratch, text, count=200, seed=0):
    cluster = {"slurm": UnderSlurm, "ssh": OverSsh}[kind](scratch, random.Random(seed))
    folder = cluster.folder
    options = (*RUN, f"data.train=[{text},s3://soak/tokens.bin]", f"data.cache={scratch / 'cache'}")
    with ExitStack() as held:
        cluster.start(held)
        held.callback(move_into, os.open("/proc/self/ns/net", os.O_RDONLY))  # or this process would end with the rest
        move_into(os.open(f"/run/netns/{cluster.namespace}", os.O_RDONLY))
        cluster.gate = bucket_with(text, cluster.address)
        cluster.wandb = held.enter_context(stand_in(lambda: Server(cluster.address)))
        injecting = faults.environment(scratch, "on_order") | {"WIDTHWISE_ORDERS": str(scratch)}
        injecting["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
        typed = {"via": cluster.prefix, "env": cluster.wandb.environment | injecting}
        job = (*cluster.launch, "launch.nodes=2", "wandb.mode=online", f"run.dir={folder.path}")
        widthwise("train", *tiny(*options, *job), **typed)

        began = time.time()
        counts = inflict(cluster, count)
        seconds = time.time() - began
        widthwise("stop", folder.path, **typed)
        uploaded = widthwise("upload", folder.path, **typed)[0]["uploaded"]
        left = ranks_among(cluster.processes())
        unbroken = unbroken_run(folder, options)

    last = folder.summary()["step"]
    ours = [(row["attempt"], row["step"]) for row in folder.metrics.rows()]
    theirs = [(row["attempt"], row["step"]) for row in cluster.wandb.history() if "train/loss" in row]
    step_seconds = statistics.median(256 / speed for speed in column(folder, "perf/tokens_per_s").values())
    renewals = sum("goes on as job" in event["message"] for event in events(folder, "requeue"))
    print(dict(counts))
    share = last * step_seconds / seconds
    print(f"{counts.total()} faults, {last:,} steps, {seconds / 60:.0f} min, {share:.1%} of it training")
    print(f"Left out: {folder.config().launch.exclude}; new jobs before a hold: {renewals}; ranks left: {len(left)}")
    print(f"The unbroken run's weights: {identical(stored(folder), stored(unbroken))}")
    print(f"W&B has {len(set(theirs))} of {len(ours)} rows, {len(theirs) - len(set(theirs))} twice; upload: {uploaded}")


if __name__ == "__main__":
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    place = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"In {place}, which stays if the soak breaks off", flush=True)
    soak(sys.argv[1], place, Path(sys.argv[2]).absolute(), *map(int, sys.argv[3:]))
    shutil.rmtree(place)
