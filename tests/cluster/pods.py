"""A stand-in for Kubernetes, which runs a container's command in one of a testbed's hosts.

A pod has the files that the example's Dockerfile copies, its working directory, a name in the
cluster's DNS, and no variables but its own. Its programs are this machine's.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from cluster.testbed import Testbed
from harness import ROOT, eventually, succeed

EXAMPLES = ROOT / "examples/kubernetes"
DOMAIN = "default.svc.cluster.local"
_HERE = Path(__file__).parent


class Pod:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()

    def await_line(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 120)
        assert re.search(pattern, self.log), self.log

    def finish(self):
        assert self.process.wait(240) == 0, self.log
        return self.log


class Cluster:
    """Has a host for each pod. Leaving the testbed ends the pods."""

    def __init__(self, testbed: Testbed, folder: Path, cleanup: contextlib.ExitStack):
        self._testbed, self._folder, self._cleanup = testbed, folder, cleanup
        self._pods = 0
        for name in ("known", "missed"):
            (folder / name).mkdir()
        for index in range(len(testbed.names)):  # A pod has an sshd only if it starts one.
            sshd = int(succeed(*testbed.command(index, ["cat", "/run/sshd.pid"])))
            os.kill(sshd, signal.SIGTERM)
        server = [sys.executable, _HERE / "name_server.py", testbed.addresses[0], folder]
        assert self._run(0, server, stdout=subprocess.PIPE).stdout.readline() == b"ready\n"

    def _run(self, index, command, **options):
        command = self._testbed.command(index, command)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def has_missed(self, name):
        return (self._folder / "missed" / name).exists()

    def _unpack_image(self, files):
        """Returns the working directory."""
        stage = (EXAMPLES / "Dockerfile").read_text().rpartition("\nFROM ")[2]
        (directory,) = re.findall(r"(?m)^WORKDIR (.*)", stage)
        for line in re.findall(r"(?m)^COPY (?!--from)(.*)", stage):
            *sources, target = line.split()
            folder = files / Path(directory, target).relative_to("/")
            folder.mkdir(parents=True, exist_ok=True)
            for source in sources:
                shutil.copy(ROOT / source, folder)
        # The pods share this machine's /tmp and /root.
        for file in files.glob("etc/ssh/*/*"):
            text = file.read_text().replace(" /tmp/", " /run/")
            file.write_text(text.replace(" /root/", f" {self._testbed.home}/"))
        return directory

    def start(self, name, subdomain, command, variables, config=None):
        """`config` is the folder to mount at /etc/mpi."""
        index, self._pods = self._pods, self._pods + 1
        files, address = self._folder / name, self._testbed.addresses[index]
        directory = self._unpack_image(files)
        full_name = f"{name}.{subdomain}.{DOMAIN}"
        search = f"search {DOMAIN} svc.cluster.local cluster.local\noptions ndots:5"
        for file, text in {
            "hosts": f"127.0.0.1 localhost\n{address} {full_name} {name}\n",
            "resolv.conf": f"nameserver {self._testbed.addresses[0]}\n{search}\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
            "passwd": (self._testbed.folder / "etc/passwd").read_text(),
        }.items():
            (files / "etc" / file).write_text(text)
        if config:
            (files / "config").symlink_to(config)
        path = f"{os.path.dirname(sys.executable)}:/usr/sbin:/usr/bin:/sbin:/bin"
        environment = {"PATH": path, "HOSTNAME": name, "HOME": str(self._testbed.home)}
        environment |= {"OMP_NUM_THREADS": "1"} | variables  # The pods share this machine's cores.
        enter = ["unshare", "--mount", "--uts", "sh", _HERE / "pod.sh", files, name, directory]
        with (files / "log").open("w") as log:
            process = self._run(index, [*enter, *command], env=environment, stdout=log, stderr=log)
        (files / "address").write_text(address)
        (files / "address").rename(self._folder / "known" / full_name)
        return Pod(process, files / "log")
