"""Runs a temporary one-node SLURM cluster in a folder, with Debian's `slurm-wlm` and `munge`."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from soak.jobs import Unavailable, free_port, wait_until


def _configuration(folder: Path) -> str:
    host = socket.gethostname().partition(".")[0]
    return f"""
        ClusterName=soak
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        AuthInfo=socket={folder}/munge,cred_expire=5
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SchedulerParameters=sched_interval=1
        SlurmdParameters=config_overrides
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2
        PartitionName=soak Nodes={host} Default=YES
    """


@contextmanager
def temporary_slurm(folder: Path) -> Iterator[Callable[..., str]]:
    """Yields a function that runs a SLURM command on that cluster."""
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd"))):
        raise Unavailable("it needs root, and the packages slurm-wlm and munge")
    folder.mkdir()
    (folder / "slurm.conf").write_text(_configuration(folder))
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    environment = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def call(*arguments: object) -> str:
        return subprocess.check_output([*map(str, arguments)], env=environment, text=True).strip()

    with ExitStack() as daemons, (folder / "log").open("w") as log:

        def serve(*arguments: str) -> None:
            daemon = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)
            daemons.callback(daemon.wait)
            daemons.callback(daemon.terminate)

        files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        # munged wants a folder that other users can enter. There are none here, hence --force.
        serve("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists, "munge")
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        wait_until(lambda: "idle" in call("sinfo", "--noheader"), "SLURM's node", 30)
        yield call
