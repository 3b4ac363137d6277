"""A job as one worker on each of `launch.hosts`. The workers live no longer than the launcher."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tpuflow.config import locations
from tpuflow.core import progress
from tpuflow.core.errors import Interrupted
from tpuflow.core.offline import offline_environment
from tpuflow.core.user_code import CODE_PATH_VARIABLE
from tpuflow.launch import log_relay, peers, reaper
from tpuflow.launch.addresses import with_port
from tpuflow.launch.platforms import JobStatus
from tpuflow.launch.ssh.connection import LOST, Connection, Unreachable
from tpuflow.runs.job import COMMAND, Job, is_fault

MAX_SILENCE_SECONDS = 60  # longer than ssh takes to give up, so the launcher knows first
KILL_SECONDS = 20


class SshJob:
    CANCEL_ON_SIGTERM = True

    def __init__(self, job: Job) -> None:
        self._job, self._launch = job, job.run.settings.launch
        self._connections = list[Connection]()
        self._silence = min(MAX_SILENCE_SECONDS, 60 * self._launch.heartbeat_minutes)
        self._has_run, self._awaited = False, ""

    def look(self) -> JobStatus | None:
        if self._awaited:
            self.create()
        if self._awaited:
            return JobStatus("waiting", self._awaited)
        statuses = [connection.status() for connection in self._connections]
        ended = [
            (c, status) for c, status in zip(self._connections, statuses, strict=True) if status
        ]
        if not ended:
            return JobStatus("running" if None in statuses else "succeeded") if statuses else None
        # The cause first: a lost host makes the others fail, and a fault makes them lose it.
        connection, status = max(ended, key=lambda pair: (pair[1] == LOST, is_fault(pair[1])))
        if status == LOST:
            return JobStatus(
                "lost", f"The connection to {connection.host} has ended.", preempted=True
            )
        detail = f"The worker on {connection.host} exited with {status}.\n{connection.tail()}"
        return JobStatus("failed" if is_fault(status) else "lost", detail.strip())

    def renew(self) -> None:
        pass

    def create(self) -> None:
        """A host that could be reached before may be restarting, and is waited for."""
        self._awaited = ""
        try:
            for name in self._launch.hosts:
                self._connections.append(Connection(self._launch, name))
            with ThreadPoolExecutor(len(self._connections)) as pool:
                first, *_ = pool.map(Connection.greeting, self._connections)
        except BaseException as error:
            self._close()
            if not (self._has_run and isinstance(error, Unreachable)):
                raise
            self._awaited = str(error).splitlines()[0].removeprefix("launch.hosts: ")
            return
        coordinator = with_port(first["address"], first["port"])
        for host, connection in enumerate(self._connections):
            connection.send(json.dumps(self._order(host, coordinator)).encode() + b"\n")
        threading.Thread(target=self._keep_alive, args=(self._connections,), daemon=True).start()
        self._has_run = True
        progress.tell_runner("saver", pid=os.getpid())

    def remove(self) -> None:
        """Workers that are all well may save first. Without one of them, the rest cannot."""
        if not self._connections:
            return
        began, order = time.monotonic(), b""
        harmless = {None, 0, Interrupted.exit_status if self._job.kind == COMMAND else 0}
        while None in (statuses := [connection.status() for connection in self._connections]):
            is_broken = LOST in statuses or (not order and not set(statuses) <= harmless)
            if (
                wanted := reaper.KILL if is_broken or order == reaper.KILL else reaper.STOP
            ) != order:
                began, order = time.monotonic(), wanted
                for connection in self._connections:
                    connection.send(order)
            if time.monotonic() - began > KILL_SECONDS + reaper.SAVE_SECONDS * (
                order == reaper.STOP
            ):
                break  # a host that hears nothing more ends its worker by itself
            time.sleep(0.1)
        self._close()
        log_relay.relay(self._job, log_relay.LAST_PASS_SECONDS)
        progress.tell_runner("saver gone", pid=os.getpid())

    def _order(self, host: int, coordinator: str) -> dict[str, object]:
        settings = self._job.run.settings
        schemes = locations.schemes(settings)
        environment = offline_environment(schemes, on_tpu=not settings.on_cpu) | {
            peers.COORDINATOR_VARIABLE: coordinator,
            peers.HOST_VARIABLE: str(host),
            CODE_PATH_VARIABLE: os.environ.get(CODE_PATH_VARIABLE, ""),
            "PYTHONUTF8": "1",
        }
        return {
            "name": f"{self._job.child_name}-{host}",
            "arguments": self._job.child_command[1:],
            "environment": environment,
            "silence": self._silence,
        }

    def _keep_alive(self, connections: list[Connection]) -> None:
        while connections is self._connections:
            for connection in connections:
                connection.send(reaper.ALIVE)
            time.sleep(self._silence / 10)

    def _close(self) -> None:
        connections, self._connections = self._connections, []
        for connection in connections:
            connection.close()
