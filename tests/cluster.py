"""Real network namespaces, with a real Slurm or real sshds inside. Nothing in them has a route out."""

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

from support import wait_for, widthwise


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


_SSHD_CONFIG = """\
ListenAddress {address}
HostKey {root}/host-key
AuthorizedKeysFile {root}/user-key.pub
PidFile none
StrictModes no
UsePAM no
PermitRootLogin prohibit-password
"""
_SSH_CONFIG = """\
Host {name}
  HostName {address}
  IdentityFile {root}/user-key
  UserKnownHostsFile {root}/known_hosts
"""


class Hosts:
    """A head node, and hosts that each run a real sshd. `prefix` types a command on the head node."""

    HEAD = "10.99.0.254"

    def __init__(self, root, head, namespaces):
        self.root, self.head, self.namespaces = root, head, namespaces
        self.addresses = {name: f"10.99.0.{number}" for number, name in enumerate(namespaces, 1)}
        self.prefix = [*inside(head), "env", f"PATH={root / 'bin'}:{os.environ['PATH']}"]

    def boot(self, host):
        config = self.root / f"sshd-{host}"
        config.write_text(_SSHD_CONFIG.format(address=self.addresses[host], root=self.root))
        self.plug(host, "up")
        run(*inside(self.namespaces[host]), shutil.which("sshd"), "-f", config)
        wait_for(lambda: run(*inside(self.namespaces[host]), "ss", "-Hltn", "sport = 22"))

    def plug(self, host, how):
        run("ip", "-n", self.head, "link", "set", f"to-{host}", how)

    def kill(self, host):
        """As when its power fails: the others hear nothing of it."""
        self.plug(host, "down")
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in self.processes(host):
                with suppress(psutil.Error):
                    act(process)

    def processes(self, *hosts):
        return [one for host in hosts or self.namespaces for one in processes(self.namespaces[host])]

    def left_behind(self):
        """The command of each process on the hosts, but for their sshd."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [" ".join(process.cmdline())] * ("[listener]" not in " ".join(process.cmdline()))
        return found


@contextmanager
def ssh_hosts(*names):
    if not (shutil.which("sshd") and shutil.which("ssh")):
        pytest.skip("needs Debian's openssh-server and openssh-client")
    Path("/run/sshd").mkdir(exist_ok=True)
    with ExitStack() as held:
        root = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="ssh")))
        head = held.enter_context(namespace())
        hosts = Hosts(root, head, {name: held.enter_context(namespace()) for name in names})
        for key in ("host-key", "user-key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key)
        run("ip", "-n", head, "link", "add", "switch", "up", "type", "bridge")
        run("ip", "-n", head, "address", "add", f"{hosts.HEAD}/24", "dev", "switch")
        for name, own in hosts.namespaces.items():
            run("ip", "-n", head, "link", "add", f"to-{name}", "type", "veth", "peer", "name", "eth0", "netns", own)
            run("ip", "-n", head, "link", "set", f"to-{name}", "master", "switch")
            run("ip", "-n", own, "address", "add", f"{hosts.addresses[name]}/24", "dev", "eth0")
            run("ip", "-n", own, "link", "set", "eth0", "up")
            hosts.boot(name)

        # The user's own config and known hosts. ssh reads those of root's real home unless it is told.
        entries = (_SSH_CONFIG.format(name=name, address=one, root=root) for name, one in hosts.addresses.items())
        (root / "config").write_text("".join(entries))
        (root / "known_hosts").write_text(f"{','.join(hosts.addresses.values())} {(root / 'host-key.pub').read_text()}")
        (root / "bin").mkdir()
        (root / "bin" / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/config "$@"\n')
        (root / "bin" / "ssh").chmod(0o755)
        yield hosts


def bubblewrap(*options):
    """A launch.wrapper: a container with its own process ids, in which none of Slurm's commands works."""
    if not shutil.which("bwrap"):
        pytest.skip("needs Debian's bubblewrap")
    slurms = filter(None, map(shutil.which, ("scontrol", "sbatch", "squeue", "srun", "scancel")))
    hidden = [word for path in slurms for word in ("--ro-bind", "/dev/null", path)]
    words = ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", *hidden, *map(str, options)]
    return f"launch.wrapper={shlex.join(words)}"


def another_widthwise(folder, edit):
    """Returns a folder for PYTHONPATH with a copy of the package, after `edit` has been called with that copy."""
    source, copy = Path(__file__).parents[1], folder / "widthwise"
    places = {"api": copy, "conf": copy / "conf"} | {one: copy / "_src" / one for one in ("model", "trainer", "launch")}
    for name, place in places.items():
        shutil.copytree(source / name, place)
    edit(copy)
    return folder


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
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=120
PartitionName=spot Nodes=ALL PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=9
PartitionName=closed Nodes=ALL State=DOWN
"""


@contextmanager
def slurm_cluster(count=2):
    """Yields the namespace's name, and the prefix for a command on the cluster."""
    if missing := [one for one in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(one)]:
        pytest.skip(f"needs Debian's slurmctld, slurmd, slurm-client and munge; there is no {missing[0]}")
    with ExitStack() as held:
        root = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="slurm", ignore_cleanup_errors=True)))
        name = held.enter_context(namespace())
        run("ip", "-n", name, "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo gives Slurm nothing
        nodes = {f"n{number}": 17000 + number for number in range(1, count + 1)}
        host = socket.gethostname().partition(".")[0]
        alike = f"NodeHostname={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=20000"
        lines = "\n".join(f"NodeName={node} Port={port} {alike}" for node, port in nodes.items())
        (root / "slurm.conf").write_text(_SLURM_CONF.format(root=root, host=host, nodes=lines))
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
        for daemon in (["slurmctld"], *(["slurmd", "-N", node] for node in nodes)):
            try:
                run(*prefix, *daemon)
            except OSError as error:
                raise OSError("".join(log.read_text() for log in root.glob("slurm*.log"))) from error
        wait_for(lambda: run(*prefix, "sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D").strip() == str(count), 60)
        yield name, prefix


@contextmanager
def login_node(prefix, cwd):
    """Yields the command, as typed there. Its jobs are cancelled at the end."""
    yield lambda *words, **options: widthwise(*words, via=prefix, cwd=cwd, **options)[0]
    run(*prefix, "scancel", "--me")
    wait_for(lambda: not run(*prefix, "squeue", "-h"))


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
