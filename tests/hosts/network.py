"""Test hosts: network namespaces on a bridge of their own, each with its host name, scratch folder and sshd.

A host sees nothing in the folders that are `hidden` from it. No host has a route to anywhere else.
"""

import contextlib
import secrets
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from harness import RayNode, clean_environment, kill_all, named, wait_until

SUBNET = "10.77.0"
RECIPE = {
    "recipe": "digits",
    "params": {"steps": 150, "batch_size": 16, "checkpoint_every": 10, "batch_norm": True},
}
TWO_BY_TWO = {"ranks": 2, "resources": {"nodes": 2}}


def _ip(*words):
    subprocess.run(["ip", *words], check=True)


class Network:
    def __init__(self):
        keys = Path(tempfile.mkdtemp(prefix="k", dir="/tmp"))  # every host can read it
        (keys / "hosts").write_text("127.0.0.1 localhost\n")
        self._name = f"rl{secrets.token_hex(3)}"
        self._keys = keys
        self.hosts = []
        _ip("netns", "add", self._name)
        _ip("-n", self._name, "link", "add", "bridge0", "up", "type", "bridge")
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / key], check=True)
        (keys / "ssh_config").write_text(
            f"IdentityFile {keys}/user\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel "
            "ERROR\n"
        )
        self.ssh = shlex.join(["ssh", "-F", str(keys / "ssh_config")])

    def add_host(self, name, hidden=()):
        host = Host(self._name, name, f"{SUBNET}.{len(self.hosts) + 1}", hidden, self._keys)
        self.hosts.append(host)
        with open(self._keys / "hosts", "a") as names:
            names.write(f"{host.address} {name}\n")
        with open(self._keys / "ssh_config", "a") as config:
            config.write(f"Host {name}\n  HostName {host.address}\n")
        return host

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.close()
        _ip("netns", "delete", self._name)
        shutil.rmtree(self._keys)


class Host:
    def __init__(self, network, name, address, hidden, keys):
        self.name, self.address = name, address
        self._network, self._namespace, self._keys = network, f"{network}-{name}", keys
        _ip("netns", "add", self._namespace)
        peer = ("peer", "name", "eth0", "netns", self._namespace)
        _ip("-n", network, "link", "add", f"to-{name}", "type", "veth", *peer)
        _ip("-n", network, "link", "set", f"to-{name}", "master", "bridge0", "up")
        _ip("-n", self._namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            _ip("-n", self._namespace, "link", "set", link, "up")

        self.scratch = f"{keys}/scratch"
        mounts = "".join(
            f"mount -t tmpfs tmpfs {shlex.quote(str(folder))}; " for folder in (self.scratch, "/run", *hidden)
        )
        script = f"set -e; mkdir -p {self.scratch}; hostname {name}; mount --bind {keys}/hosts /etc/hosts; "
        script += f"{mounts}mkdir /run/sshd; echo ready; exec sleep infinity"
        self._holder = subprocess.Popen(
            ["ip", "netns", "exec", self._namespace, "unshare", "--uts", "--mount", "sh", "-c", script],
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts", "--mount", "--wd=."]
        self._sshd = None

    def run(self, script):
        return subprocess.run(
            [*self.prefix, "sh", "-c", script], check=True, capture_output=True, text=True
        ).stdout

    def ray_node(self, *options, **more):
        return RayNode(
            *options, address=self.address, prefix=self.prefix, env={"TMPDIR": self.scratch}, **more
        )

    def start_sshd(self):
        settings = [
            f"AuthorizedKeysFile={self._keys}/user.pub",
            "StrictModes=no",
            "UseDNS=no",
            "PidFile=none",
        ]
        settings += ["PasswordAuthentication=no", f"ListenAddress={self.address}"]
        # Its own HOME, so that the machine's login scripts stay out of it.
        settings.append(f"SetEnv=TMPDIR={self.scratch} HOME={self.scratch}")
        options = [word for setting in settings for word in ("-o", setting)]
        command = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", f"{self._keys}/host", *options]
        self._sshd = subprocess.Popen([*self.prefix, *command], env=clean_environment())
        wait_until(lambda: ":22 " in self.run("ss -ltn"), "sshd listens")

    def processes(self):
        """All that runs on this host, but for what the test itself keeps there."""
        pids = subprocess.run(
            ["ip", "netns", "pids", self._namespace], capture_output=True, text=True
        ).stdout.split()
        found = []
        for pid in set(map(int, pids)) - {self._holder.pid, self._sshd and self._sshd.pid}:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def set_link(self, state):
        _ip("-n", self._network, "link", "set", f"to-{self.name}", state)

    def kill_everything(self, but=()):
        """All at one instant, as a power cut would."""
        spared = [process for name in but for process in named(name, self.processes())]
        processes = [process for process in self.processes() if process not in spared]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        kill_all([process for process in (*processes, *self.processes()) if process not in spared])

    def close(self):
        self.kill_everything()
        for process in filter(None, (self._sshd, self._holder)):
            process.kill()
            process.wait()
        self._holder.stdout.close()
        _ip("netns", "delete", self._namespace)
