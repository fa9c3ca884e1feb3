"""Hosts made of namespaces, each with a real sshd, on a bridge that has no route out."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.harness.faults import wait_until

LAUNCHER_ADDRESS = "198.51.100.1"
ADDRESSES = {"head": "198.51.100.10", "worker-1": "198.51.100.11", "worker-2": "198.51.100.12"}
WHEELHOUSE = "/mnt/wheelhouse"
"""Where each host finds the packages to install."""
SSHD = "/usr/sbin/sshd"
_ETH_P_ALL, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 3, 33, 263, 6

_BOOT = f"""
set -e
name=$1 address=$2 own=$3 wheelhouse=$4 project=$5
hostname "$name"
mount -t tmpfs none /mnt
mkdir /mnt/own {WHEELHOUSE}
mount --bind "$own" /mnt/own
mount --bind -o ro "$wheelhouse" {WHEELHOUSE}
mount -t tmpfs none "$project"
mount --bind /mnt/own/tmp /tmp
mount --bind /mnt/own/passwd /etc/passwd
mount --bind /mnt/own/hosts /etc/hosts
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mkdir /run/sshd
echo ready
read -r _
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up
{SSHD} -D -e -f /mnt/own/sshd_config &
wait
"""

_SSHD_CONFIG = """
HostKey /mnt/own/host_key
AuthorizedKeysFile /mnt/own/authorized_keys
AuthenticationMethods publickey
PermitRootLogin prohibit-password
StrictModes no
PidFile none
"""


@dataclass(frozen=True)
class Host:
    name: str
    folder: Path
    process: psutil.Popen

    def runs(self, program):
        return any(child.info["name"] == program for child in self._processes())

    def crash(self):
        """As a power cut and a new start would: all that anybody started there is killed, and its disk stays."""
        (init,) = self.process.children()
        spared = {init.pid, min(init.children(), key=psutil.Process.create_time).pid}
        for send in (psutil.Process.suspend, psutil.Process.kill):
            for process in self.process.children(recursive=True):
                if process.pid not in spared:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        send(process)

    def copies(self):
        """The files that jobs hold there."""
        tops = self.folder.glob("tmp/farm-job-*")
        return [name for top in tops for _, _, names in os.walk(top) for name in names]

    def _processes(self):
        own = {child.pid for child in self.process.children(recursive=True)}
        return (process for process in psutil.process_iter(["name"]) if process.pid in own)


@contextlib.contextmanager
def overheard(hosts):
    """Fills with every packet that goes to or from these hosts within the block."""

    def listen(wire):
        while True:
            try:
                packets.extend(wire.recv(1 << 17))
            except TimeoutError:
                if is_over.is_set():
                    return

    packets, is_over = bytearray(), threading.Event()
    wires = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in hosts]
    for wire, host in zip(wires, hosts, strict=True):
        wire.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 28)
        wire.settimeout(0.02)
        wire.bind((host.name, _ETH_P_ALL))
    listeners = [threading.Thread(target=listen, args=(wire,), daemon=True) for wire in wires]
    for listener in listeners:
        listener.start()
    yield packets
    is_over.set()
    for wire, listener in zip(wires, listeners, strict=True):
        listener.join()
        _, dropped = struct.unpack("II", wire.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped
        wire.close()


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


def make_bridge():
    _ip("link set lo up")
    _ip("link add bridge0 type bridge")
    _ip(f"address add {LAUNCHER_ADDRESS}/24 dev bridge0")
    _ip("link set bridge0 up")


def start_host(name, folder, user, public_key, wheelhouse, project):
    """It lives as long as the caller's PID namespace. It cannot see `project`, or another host's files."""
    (folder / "home").mkdir(parents=True)
    (folder / "tmp").mkdir()
    make_key(folder / "host_key")
    files = {
        "sshd_config": _SSHD_CONFIG,
        "authorized_keys": public_key,
        "passwd": f"{user}:*:0:0::/mnt/own/home:/bin/bash\nsshd:*:65534:65534::/run/sshd:/bin/false\n",
        "hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in ADDRESSES.items()),
        "home/.profile": f"export PATH={Path(sys.base_prefix, 'bin')}:$PATH\n",
        "home/.bashrc": "",
    }
    for file, text in files.items():
        (folder / file).write_text(text)
    namespaces = ["unshare", "--net", "--pid", "--mount", "--uts", "--ipc", "--fork", "--mount-proc"]
    with (folder / "sshd.log").open("w") as log:
        process = psutil.Popen(
            [*namespaces, "bash", "-c", _BOOT, "boot", name, ADDRESSES[name], folder, wheelhouse, project],
            cwd="/",
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        )
    assert process.stdout.readline(), (folder / "sshd.log").read_text()
    _ip(f"link add name {name} type veth peer name eth0 netns {process.pid}")
    _ip(f"link set dev {name} master bridge0 up")
    process.stdin.write(b"\n")
    process.stdin.close()
    wait_until(lambda: _answers(ADDRESSES[name]) or process.poll() is not None)
    assert process.poll() is None, (folder / "sshd.log").read_text()
    return Host(name, folder, process)


def _answers(address):
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex((address, 22)) == 0


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)
