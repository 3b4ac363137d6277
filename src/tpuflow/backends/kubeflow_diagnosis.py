"""Why a run on Kubeflow failed, or what it waits for.

The run's own record says neither. Its Argo workflow has a message for each pod, into which a
failing step of tpuflow's writes its explanation. For the rest there are the pods' logs.
"""

import base64
import contextlib
import dataclasses
import datetime
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from tpuflow.backends.contract import RemoteRun, failed_as
from tpuflow.backends.kubeflow_connection import Connection
from tpuflow.components.library import TASK_NAMES
from tpuflow.components.tasks import LAUNCHERS
from tpuflow.core.errors import TpuflowError
from tpuflow.core.failure import Explanation
from tpuflow.launch.platforms import RUNNING, WAITING

Node = dict[str, Any]
LOG_BYTES, LOG_LINES, SHOWN_LINES, LOGS_READ = 2**16, 300, 12, 3
_LAUNCHERS = {TASK_NAMES[name] for name in LAUNCHERS}
_LOST = re.compile(r"exit code (137|143)|pod deleted|evict|preempt|shutdown|low on resource", re.I)
_PASSING = re.compile(r"signal: (killed|terminated)|connection refused|code = Unavailable")
# What Argo, KFP's Go programs and its Python executor log when all is well, or about themselves.
_CHATTER = re.compile(
    r'time=|[IW]\d{4} |\[KFP Executor |Error: exit status|\s*"[^"]*": |[\s"{}\[\],]*$'
)
_GLOG = re.compile(r"^[EF]\d{4} [^\]]*\] ")
_JOB_NEWS = re.compile(rf"^(?:trial \d+: )?(?:{WAITING}(.*)|{RUNNING}|\[worker .*)$", re.M)
_FIXES = {
    r"ImagePull|ErrImage|InvalidImageName": "Push the image with `tpuflow image`, and if its "
    "registry needs a login, set kubeflow.image_pull_secrets.",
    r'secret "|find key': "Create that secret, or correct kubeflow.secrets.",
    r"persistentvolumeclaim": "Check the claims in kubeflow.volumes.",
    r"violates PodSecurity": "Set defaultSecurityContextRunAsNonRoot, as docs/kubeflow.md says.",
    r'forbidden: User "system:serviceaccount|serviceaccount "': "Give the runs' service account "
    "the roles that docs/kubeflow.md names. `tpuflow doctor` checks them.",
    r"OOMKilled": "It ran out of memory. Give the steps larger nodes.",
}


class Diagnosis:
    def __init__(self, api: Connection, run: RemoteRun) -> None:
        self._api, self._run = api, run
        runtime = api.get(f"apis/v1beta1/runs/{run.id}").get("pipeline_runtime", {})
        self._workflow = json.loads(runtime.get("workflow_manifest") or "{}")
        self._nodes: list[Node] = list(self._workflow.get("status", {}).get("nodes", {}).values())

    def explained(self) -> RemoteRun:
        if self._run.state == "failed":
            return failed_as(self._run, self._failure())
        return dataclasses.replace(self._run, waiting_for="\n".join(dict.fromkeys(self._waits())))

    def log(self) -> str:
        """The end of each step's log, without what KFP and Argo add."""
        lines = []
        pods = sorted(self._last_attempts(), key=lambda pod: pod.get("startedAt") or "")
        for pod in filter(_is_executor, pods):
            log = self._live_log(pod) or self._archived_log(pod)
            lines += [_step(pod), *(f"  {it}" for it in log.splitlines() if not _CHATTER.match(it))]
        return "\n".join(lines)

    def _failure(self) -> Explanation:
        failed = [pod for pod in self._last_attempts() if pod["phase"] in ("Failed", "Error")]
        if not failed:
            said = (
                node.get("message") for node in [self._workflow.get("status", {}), *self._nodes]
            )
            return Explanation(
                "", _with_fix(next(filter(None, said), "No step has failed.")), False
            )
        pod = min(failed, key=lambda found: found.get("finishedAt") or "")  # the others may follow
        message = pod.get("message", "")
        if explanation := Explanation.within(message):
            return explanation
        if _LOST.search(message) and "OOMKilled" not in message:
            cause = (
                f"Its pod was deleted or evicted ({message}). `tpuflow doctor` checks whether the "
                "cluster retries such a step."
            )
            return Explanation(_step(pod), cause, True)
        log = self._live_log(pod) or self._archived_log(pod)
        lines = [_GLOG.sub("", line) for line in log.splitlines() if not _CHATTER.match(line)]
        cause = "\n".join([message, *(line[:600] for line in lines[-SHOWN_LINES:])]).strip()
        guess = Explanation(_step(pod), _with_fix(cause), bool(_PASSING.search(cause)))
        return Explanation.within(log) or guess

    def _waits(self) -> Iterator[str]:
        began = datetime.datetime.fromisoformat(self._run.created or "2000-01-01T00:00:00Z")
        if not self._nodes and (datetime.datetime.now(datetime.UTC) - began).total_seconds() > 60:
            yield "Kubeflow has yet to start it. Look at Argo's workflow controller."
        for node in self._nodes:
            if node["phase"] in ("Pending", "Running") and (message := node.get("message")):
                is_brief = message.startswith(("PodInitializing", "ContainerCreating"))
                why = "its pod is starting, or pulling its image" if is_brief else message
                yield f"{_step(node)}: {_with_fix(why)}"
        running = (pod for pod in self._last_attempts() if pod["phase"] == "Running")
        launchers = [pod for pod in running if _step(pod) in _LAUNCHERS and _is_executor(pod)]
        for pod in launchers[:LOGS_READ]:
            if (news := _JOB_NEWS.findall(self._live_log(pod))) and news[-1]:
                yield f"{_step(pod)}: {news[-1]}"

    def _last_attempts(self) -> list[Node]:
        """Argo numbers the attempts in a node's name, as in `root(0).train(0).executor(2)`."""
        attempt = r"\((\d+)\)"
        pods = [node for node in self._nodes if node["type"] == "Pod"]
        pods.sort(key=lambda pod: list(map(int, re.findall(attempt, pod["name"]))))
        return list({re.sub(attempt, "", pod["name"]): pod for pod in pods}.values())

    def _live_log(self, pod: Node) -> str:
        """Ask the API server, then the UI's server, which may be in front of it, then kubectl's.

        The API server of a single-user Kubeflow looks for the pod in no namespace, and fails.
        """
        metadata = self._workflow["metadata"]
        name = f"{metadata['name']}-{pod['templateName']}-{pod['id'].rpartition('-')[2]}"
        query = {"podname": name, "runid": self._run.id, "podnamespace": metadata["namespace"]}
        direct = f"apis/v1alpha1/runs/{self._run.id}/nodes/{name}/log"
        for path in (direct, f"k8s/pod/logs?{urllib.parse.urlencode(query)}"):
            with contextlib.suppress(TpuflowError):
                log = self._api.tail(path, LOG_BYTES)
                # Both may answer 200 with something else: an error, or the UI's own page.
                if not log.lower().startswith(('{"error_message"', "<!doctype html")):
                    return log
        # Here, for the Kubernetes client takes a second to import.
        from tpuflow.launch.kubernetes.cluster import Cluster

        with contextlib.suppress(TpuflowError):
            return Cluster(metadata["namespace"]).log_tail(name, "main", LOG_LINES)
        return ""

    def _archived_log(self, pod: Node) -> str:
        path = f"apis/v1beta1/runs/{self._run.id}/nodes/{pod['id']}/artifacts/main-logs:read"
        try:
            content = base64.b64decode(self._api.get(path)["data"])
        except (TpuflowError, KeyError, ValueError):
            return ""
        return content[-LOG_BYTES:].decode(errors="replace")


def _tasks(node: Node) -> list[str]:
    return re.sub(r"\([^)]*\)", "", node["name"]).split(".")


def _is_executor(pod: Node) -> bool:
    return _tasks(pod)[-1] == "executor"


def _step(node: Node) -> str:
    """A task has a driver's pod, and then an executor's."""
    task = _tasks(node)[-2 if _is_executor(node) else -1].removesuffix("-driver")
    return "start" if task == "root" else task


def _with_fix(cause: str) -> str:
    fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, cause)), "")
    return f"{cause}\n{fix}".strip()
