"""Real network namespaces, and a real two-node Slurm inside one. Nothing in them has a route out."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support import wait_for


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise OSError(f"{command}: {done.stderr}")
    return done.stdout


@contextmanager
def namespace():
    """Yields its name. Whatever still runs in it at the end was started by the test, and is killed."""
    name = f"ww{uuid.uuid4().hex[:8]}"
    try:
        run("ip", "netns", "add", name)
    except OSError as error:
        pytest.skip(f"needs iproute2 and the right to make network namespaces: {error}")
    try:
        run("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        kill_all(name)
        run("ip", "netns", "delete", name)


def processes(name):
    found = []
    for pid in run("ip", "netns", "pids", name).split():
        with suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(int(pid)))
    return found


def kill_all(name):
    for process in processes(name):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def inside(name):
    return ["nsenter", f"--net=/run/netns/{name}"]  # `ip netns exec` would hide the cgroups that slurmd looks for


@contextmanager
def two_hosts():
    """At 10.99.0.1 and 10.99.0.2, each with a cable called eth0."""
    with namespace() as first, namespace() as second:
        run("ip", "-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
        for number, name in enumerate((first, second), 1):
            run("ip", "-n", name, "address", "add", f"10.99.0.{number}/24", "dev", "eth0")
            run("ip", "-n", name, "link", "set", "eth0", "up")
        yield first, second


_SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=20
ReturnToService=2
SlurmdTimeout=20
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=20000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=20000
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=120
PartitionName=spot Nodes=n1,n2 PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=n1,n2 PriorityTier=9
PartitionName=closed Nodes=n1,n2 State=DOWN
"""


@contextmanager
def slurm_cluster():
    """Yields the namespace's name, and the prefix for a command on the cluster."""
    if missing := [one for one in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(one)]:
        pytest.skip(f"needs Debian's slurmctld, slurmd, slurm-client and munge; there is no {missing[0]}")
    with ExitStack() as held:
        root = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="slurm", ignore_cleanup_errors=True)))
        name = held.enter_context(namespace())
        run("ip", "-n", name, "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo gives Slurm nothing
        (root / "slurm.conf").write_text(_SLURM_CONF.format(root=root, host=socket.gethostname().partition(".")[0]))
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 would ask systemd for a scope
        (root / "key").write_bytes(os.urandom(128))
        (root / "key").chmod(0o600)
        prefix = [*inside(name), "env", f"SLURM_CONF={root / 'slurm.conf'}"]
        places = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "m.pid",
            "log-file": "m.log",
            "seed-file": "s",
        }
        run(*prefix, "munged", "--force", *(f"--{option}={root / file}" for option, file in places.items()))
        for daemon in (["slurmctld"], ["slurmd", "-N", "n1"], ["slurmd", "-N", "n2"]):
            try:
                run(*prefix, *daemon)
            except OSError as error:
                raise OSError("".join(log.read_text() for log in root.glob("slurm*.log"))) from error
        wait_for(lambda: run(*prefix, "sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D").strip() == "2", 60)
        yield name, prefix


def kill_node(name, node):
    """Its slurmd, and all that runs under that, at one blow."""
    victims = set()
    for process in processes(name):
        with suppress(psutil.Error):
            if process.cmdline()[:3] == ["slurmd", "-N", node]:
                victims.add(process)
            elif process.environ().get("SLURMD_NODENAME") == node:
                victims |= {process, *(parent for parent in process.parents() if parent.name() == "slurmstepd")}
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in victims:
            with suppress(psutil.Error):
                act(process)


def boot_node(prefix, node):
    """With -c it knows of no earlier job, as after a reboot."""
    run(*prefix, "slurmd", "-N", node, "-c")


def flaky_commands(folder):
    """Returns a PATH. While the file NAME.fails has lines, that command uses one up and times out."""
    folder.mkdir(exist_ok=True)
    for name in ("sbatch", "scontrol", "squeue"):
        fails, real = shlex.quote(str(folder / f"{name}.fails")), shutil.which(name)
        done_anyway = f'{real} "$@" >/dev/null' if name == "sbatch" else ":"
        (folder / name).write_text(
            f"#!/bin/sh\nif [ -s {fails} ]; then sed -i 1d {fails}; {done_anyway}\n"
            f'  echo "{name}: error: Socket timed out on send/recv operation" >&2; exit 1; fi\nexec {real} "$@"\n'
        )
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"
