"""A real three-node Slurm on this machine, in a network namespace that has loopback and nothing else.

n1 and n2 have 2 dummy GPUs and 8 CPUs, of which 2 are reserved. n3 has 8 CPUs.
As on many sites, `shared` is a link on the submit host, and its target does not exist on the nodes.
"""

import contextlib
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from shardgym.process.child import spawn
from tests.support import eventually

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
NODES = ("n1", "n2", "n3")

SLURM_CONF = """\
ClusterName=private
SlurmUser=root
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
SlurmdSpoolDir={root}/spool-%n
# The nodes claim more than the machine has, and nothing confines a job.
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
# Only the backfill scheduler starts a heterogeneous job, by default every 30 s.
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=DEFAULT Sockets=1 CoresPerSocket=8 ThreadsPerCore=1 RealMemory=32768
# As on real sites, GPU nodes are given out last. Otherwise a CPU group takes one that a later group needs.
NodeName=DEFAULT Weight=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16001 Gres=gpu:2 CoreSpecCount=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.2 Port=16002 Gres=gpu:2 CoreSpecCount=2
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.3 Port=16003 Weight=1
PartitionName=batch Nodes=n[1-3] Default=YES
"""


def why_unavailable():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{', '.join(missing)} not installed; run scripts/install-test-tools as root"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        return "a private Slurm needs root, and network and mount namespaces"
    return None


class Process(subprocess.Popen):
    def __exit__(self, *exc_info):
        self.kill()
        super().__exit__(*exc_info)


class PrivateSlurm(contextlib.ExitStack):
    def start(self):
        self.root = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
        self.callback(shutil.rmtree, self.root)
        self.root.chmod(0o755)
        for folder in ("state", "site", "disk/shared", "tmp", *(f"spool-{node}" for node in NODES)):
            (self.root / folder).mkdir(parents=True)
        self.shared = self.root / "site/shared"
        self.shared.symlink_to(self.root / "disk/shared")
        self._write_config()
        self.env = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("RAY_", "SLURM", "SBATCH"))
            },
            "PATH": PATH,
            "TMPDIR": str(self.root / "tmp"),
            "SLURM_CONF": str(self.root / "slurm.conf"),
            # Ray would start a worker for each of the 20 CPUs that the nodes claim.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        self._make_network()
        files = [f"--{name}-file={self.root}/munge.{name}" for name in ("key", "pid", "seed")]
        self._daemon(
            "munged", "munged", "--foreground", "--force", f"--socket={self.root}/munge.socket", *files
        )
        self._await((self.root / "munge.socket").exists)
        self._daemon("slurmctld", "slurmctld", "-D")
        self._await(lambda: "is UP" in self.run("scontrol", "ping").stdout)
        hide = f'cd {self.root} && mount --bind disk site && mount -t tmpfs none disk && exec "$@"'
        self._nodes = {
            node: self._daemon(node, "unshare", "--mount", "sh", "-c", hide, "-", "slurmd", "-D", "-N", node)
            for node in NODES
        }
        self._await(self.is_idle)
        return self

    def _make_network(self):
        steps = [
            # Loopback is still down, so this shows that an attempt with no route is counted.
            "(: </dev/tcp/127.0.0.1/1) 2>/dev/null; ip link set lo up",
            # Slurm's resolver ignores IPv4 unless there is an address besides 127.0.0.1.
            "ip address add 127.0.0.2/8 dev lo",
            "echo up",
            "exec sleep infinity",
        ]
        self._enter = []
        self._network = self._daemon("network", "unshare", "--net", "bash", "-c", " && ".join(steps))
        self._await(lambda: self._network.log_tail() == "up")
        self._enter = ["nsenter", f"--net=/proc/{self._network.pid}/ns/net"]
        assert self._unrouted() == 1

    def _write_config(self):
        key = self.root / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        for number in (0, 1):
            os.mknod(self.root / f"gpu{number}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        (self.root / "gres.conf").write_text(f"NodeName=n[1-2] Name=gpu File={self.root}/gpu[0-1]\n")
        host = socket.gethostname().partition(".")[0]
        (self.root / "slurm.conf").write_text(SLURM_CONF.format(root=self.root, host=host))

    def _daemon(self, name, *command):
        child = spawn([*self._enter, *command], env=self.env, cwd="/", log=self.root / f"{name}.log")
        self.callback(child.wait, 10)
        self.callback(child.stop)
        return child

    def _await(self, condition):
        try:
            eventually(condition)
        except AssertionError:
            logs = "\n".join(f"{log}:\n{log.read_text()[-1500:]}" for log in self.root.glob("*.log"))
            raise AssertionError(f"Slurm did not get ready.\n{logs}") from None

    def popen(self, *command, cwd=None, env=None, **options):
        """Start a command on the submit host, as a shell in `cwd` would."""
        cwd = cwd or self.shared
        env = {**self.env, "PWD": str(cwd), **(env or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
        return Process([*self._enter, *map(str, command)], cwd=cwd, env=env, text=True, **pipes, **options)

    def run(self, *command, stdin="", timeout=150, **options):
        with self.popen(*command, **options) as process:
            stdout, stderr = process.communicate(stdin, timeout)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def launcher(self, job, *arguments, cwd):
        """The command line of `shardgym slurm` for this job, whose file is written into `cwd`."""
        (cwd / "job.yaml").write_text(job if isinstance(job, str) else yaml.safe_dump(job))
        return [sys.executable, "-m", "shardgym", "slurm", "job.yaml", *arguments]

    def launch(self, job, *arguments, cwd, env=None):
        return self.run(*self.launcher(job, *arguments, cwd=cwd), cwd=cwd, env=env)

    def is_idle(self):
        return self.run("sinfo", "--Node", "--noheader", "--format=%T").stdout.split() == ["idle"] * len(
            NODES
        )

    def job_ids(self, states="all"):
        return self.run("squeue", "--noheader", f"--states={states}", "--format=%A").stdout.split()

    def job_processes(self, *nodes, running=""):
        """All that jobs have left or are running on these nodes. Each slurmd's warden adopts the orphans."""
        found = []
        for node in nodes or NODES:
            slurmd = psutil.Process(self._nodes[node].pid)
            for process in slurmd.parent().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    alive = process != slurmd and process.status() != psutil.STATUS_ZOMBIE
                    if alive and running in " ".join(process.cmdline()):
                        found.append(process)
        return found

    def outside_attempts(self):
        """How often any process here has tried an address that is not loopback, as the kernel counts."""
        return self._unrouted() - 1

    def _unrouted(self):
        names, counts = map(
            str.split, Path(f"/proc/{self._network.pid}/net/snmp").read_text().splitlines()[:2]
        )
        return int(counts[names.index("OutNoRoutes")])

    def clear(self):
        self.run("scancel", "--user=root")
        self._await(self.is_idle)
