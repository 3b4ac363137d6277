"""One host's `ssh` process."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
import threading
from typing import Any

import tpuflow
from tpuflow.config.platform_settings import LaunchSettings
from tpuflow.core.errors import InputError
from tpuflow.launch.ssh import remote
from tpuflow.launch.tails import tail_of

LOST = 255  # as ssh exits where the fault is its own
GREETING_SECONDS = 120
# After the user's own options, which therefore win.
_OPTIONS = "BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=3"


class Unreachable(InputError):
    pass


class Connection:
    def __init__(self, launch: LaunchSettings, host: str) -> None:
        self.host, self._python = host, launch.python
        home, path = (
            ("~/", launch.python[2:]) if launch.python.startswith("~/") else ("", launch.python)
        )
        options = [word for option in _OPTIONS for word in ("-o", option)]
        command = [*map(os.path.expanduser, shlex.split(launch.ssh)), "-T", *options, "--", host]
        command.append(f"exec {home}{shlex.quote(path)} -P -m {remote.MODULE}")
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        try:
            self._process = subprocess.Popen(command, bufsize=0, **pipes)
        except OSError as error:
            raise InputError(
                f"launch.ssh: cannot run {command[0]}: {error.strerror}. Install it."
            ) from None

    def greeting(self) -> dict[str, Any]:
        alarm = threading.Timer(GREETING_SECONDS, self._process.kill)
        alarm.start()
        lines = (line.decode(errors="replace") for line in self._process.stdout or ())
        said = next((line for line in lines if remote.GREETING in line), "")
        alarm.cancel()
        if not said and (self._process.wait() == LOST or self._process.returncode < 0):
            raise Unreachable(
                f"launch.hosts: cannot reach {self.host}. Check that `ssh {self.host}` works with "
                f"no question asked.\n{self.tail()}".strip()
            )
        if not said:
            raise InputError(
                f"launch.python: {self._python} on {self.host} does not run tpuflow. Install it "
                f"there, or name the Python that has it.\n{self.tail()}".strip()
            )
        greeting = json.loads(said.partition(remote.GREETING)[2])
        if greeting["version"] != tpuflow.__version__:
            raise InputError(
                f"launch.hosts: {self.host} has tpuflow {greeting['version']}, and this machine "
                f"has {tpuflow.__version__}. Install the same on both."
            )
        return greeting

    def send(self, content: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # its status tells of that
            self._process.stdin.write(content)

    def status(self) -> int | None:
        status = self._process.poll()
        return LOST if status and status < 0 else status

    def tail(self) -> str:
        return tail_of(self._errors, remote.TAIL_BYTES).strip()

    def close(self) -> None:
        with self._process, self._errors:
            self._process.kill()
