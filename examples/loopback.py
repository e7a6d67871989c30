"""Keeps a local cluster to itself.

A TensorFlow worker runs whatever it is sent, and listens on every interface, whatever address it
is given. So local workers run in a network namespace, where loopback is the only interface.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_INSIDE = "DATALAYER_EXAMPLE_CONFINED"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def can_confine() -> bool:
    """Whether this system lets a process make a network namespace."""
    return bool(shutil.which("unshare")) and subprocess.call([*_UNSHARE, "true"]) == 0


def confine_to_loopback() -> None:
    """Starts this program again in a namespace of its own, and returns in there."""
    if _INSIDE not in os.environ:
        if not can_confine():
            sys.exit(
                "TensorFlow's workers listen on every interface, and this system offers no private "
                "network namespace to hide them in. On a network that you trust, add --open_ports."
            )
        command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
