"""Stands in for nodes: it starts each container's own command and environment as a process."""

import base64
import copy
import math
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

from support.servers import free_port


def start_container(command, variables, log):
    """The image's Python is ours, and the node's chips are CPU devices."""
    kept = ("HOME", "GCE_", "NO_GCE", "TPU_SKIP", "STORAGE_EMULATOR", "AWS_EC2", "XLA_FLAGS")
    kept += ("TPUFLOW_CODE_PATH",)  # which the image sets
    node = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    node |= {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "JAX_PLATFORMS": "cpu"}
    with log.open("wb") as file:
        return subprocess.Popen(
            command, env=node | variables, stdout=file, stderr=file, cwd=log.parent
        )


class Playing:
    """Calls `turn` again and again in a thread, and ends its processes afterwards."""

    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self._stopped, self._error = threading.Event(), None
        self._thread = threading.Thread(target=self._play)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        for process in self.processes.values():
            process.kill()
            process.wait()
        if self._error:
            raise self._error

    def alive(self):
        return [process for process in list(self.processes.values()) if process.poll() is None]

    def _play(self):
        try:
            while not self._stopped.wait(0.3):
                self.turn()
        except Exception as error:
            self._error = error


class Kubelet(Playing):
    def __init__(self, namespace, folder, plays_job_sets=False):
        super().__init__(folder)
        self._namespace, self._plays_job_sets = namespace, plays_job_sets
        self.jobs, self.environments, self._ports, self._told = set(), [], {}, set()

    def preempt(self, pod):
        """As a spot node goes: with no time to save."""
        reason = {"type": "DisruptionTarget", "status": "True", "message": "the node was preempted"}
        self._namespace.set_status("pods", pod, {"conditions": [reason]})
        self.processes[pod["metadata"]["uid"]].kill()

    def turn(self):
        if self._plays_job_sets:
            for job_set in self._namespace.list("jobsets"):
                self._control(job_set)
        self.jobs |= {job["metadata"]["uid"] for job in self._namespace.list("jobs")}
        for pod in self._namespace.workers():
            name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
            process, deleted = self.processes.get(uid), "deletionTimestamp" in pod["metadata"]
            if not process and not deleted:
                self._start(pod)
            elif process and process.poll() is None:
                if deleted and uid not in self._told:
                    self._told.add(uid)
                    process.send_signal(signal.SIGTERM)
            elif process and pod["status"]["phase"] == "Running":
                self._report_exit(pod, process.returncode)
            elif deleted:
                self._namespace.request("DELETE", "pods", f"/{name}?gracePeriodSeconds=0")

    def _start(self, pod):
        name, [container] = pod["metadata"]["name"], pod["spec"]["containers"]
        variables = {entry["name"]: self._value(pod, entry) for entry in container["env"]}
        if not (variables := self._resolve_hosts(variables)):
            return
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        if self._namespace.request("POST", "pods", f"/{name}/binding", binding).ok:
            command = [word.replace("$$", "$") for word in container["command"]]
            self.environments.append(variables | {"account": pod["spec"]["serviceAccountName"]})
            self.processes[pod["metadata"]["uid"]] = start_container(
                command, variables, self.folder / name
            )
            self._namespace.set_status("pods", pod, {"phase": "Running"})

    def _value(self, pod, entry):
        source = entry.get("valueFrom", {})
        if field := source.get("fieldRef"):
            section, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field["fieldPath"]).groups()
            return pod["metadata"][section][key]
        if secret := source.get("secretKeyRef"):
            data = self._namespace.request("GET", "secrets", f"/{secret['name']}").json()["data"]
            return base64.b64decode(data[secret["key"]]).decode()
        return entry["value"]

    def _resolve_hosts(self, variables):
        """Play DNS, where a pod has a name only if a headless Service selects it."""
        services = {s["metadata"]["name"]: s["spec"] for s in self._namespace.list("services")}
        for pod in self._namespace.workers():
            service = services.get(pod["spec"]["subdomain"], {})
            if (
                service.get("clusterIP") == "None"
                and service["selector"].items() <= pod["metadata"]["labels"].items()
            ):
                host = re.escape(f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}")
                address = f"127.0.0.1:{self._ports.setdefault(pod['metadata']['uid'], free_port())}"
                resolved = {k: re.sub(rf"^{host}:\d+$", address, v) for k, v in variables.items()}
                if resolved != variables:
                    return resolved
        return None

    def _report_exit(self, pod, code):
        log = (self.folder / pod["metadata"]["name"]).read_text()
        ended = {
            "exitCode": code if code >= 0 else 128 - code,
            "message": log[-2000:] if code else "",
        }
        container = {"name": "worker", "image": "x", "state": {"terminated": ended}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
        self._namespace.set_status("pods", pod, status)

    def _control(self, job_set):
        """What JobSet's controller does: a Job for each replica, a Service, and the outcome."""
        name, [replicated] = job_set["metadata"]["name"], job_set["spec"]["replicatedJobs"]
        owner = {key: job_set[key] for key in ("apiVersion", "kind")}
        owned = {"ownerReferences": [owner | {"name": name, "uid": job_set["metadata"]["uid"]}]}
        selector = {"jobset.sigs.k8s.io/jobset-name": name}
        jobs = [
            j
            for j in self._namespace.list("jobs")
            if j["metadata"]["ownerReferences"] == owned["ownerReferences"]
        ]
        for index in range(len(jobs), replicated["replicas"]):
            job = copy.deepcopy(replicated["template"])
            pod = job["spec"]["template"]
            pod["metadata"]["labels"] |= selector
            pod["metadata"]["annotations"]["jobset.sigs.k8s.io/job-index"] = str(index)
            pod["spec"]["subdomain"] = name
            job["metadata"] = {"name": f"{name}-{replicated['name']}-{index}", **owned}
            self._namespace.request("POST", "jobs", body=job)
        service = {
            "metadata": {"name": name, **owned},
            "spec": {"clusterIP": "None", "selector": selector},
        }
        self._namespace.request("POST", "services", body=service)
        kinds = [c["type"] for job in jobs for c in job["status"].get("conditions", ())]
        if "Failed" in kinds or kinds.count("Complete") == replicated["replicas"]:
            outcome = "Failed" if "Failed" in kinds else "Completed"
            details = {
                "reason": outcome,
                "message": "",
                "lastTransitionTime": "2026-01-01T00:00:00Z",
            }
            self._namespace.set_status(
                "jobsets", job_set, {"conditions": [{"type": outcome, "status": "True", **details}]}
            )


class VertexNodes(Playing):
    def __init__(self, server, folder):
        super().__init__(folder)
        self._server = server

    def turn(self):
        with self._server.lock:
            for job in self._server.jobs:
                if job["state"] == "JOB_STATE_PENDING":
                    self._start(job)
                own = [p for (name, _), p in self.processes.items() if name == job["name"]]
                codes = [process.poll() for process in own]
                if job["state"] == "JOB_STATE_RUNNING" and any(codes):
                    message = (
                        f"The replica exited with a non-zero status of {max(filter(None, codes))}."
                    )
                    job |= {"state": "JOB_STATE_FAILED", "error": {"code": 3, "message": message}}
                elif job["state"] == "JOB_STATE_RUNNING" and codes[0] == 0:  # whatever the rest do
                    job["state"] = "JOB_STATE_SUCCEEDED"
                if job["state"] != "JOB_STATE_RUNNING":
                    for process in own:
                        process.kill()

    def _start(self, job):
        [pool] = job["jobSpec"]["workerPoolSpecs"]
        machine, container = pool["machineSpec"], pool["containerSpec"]
        chips = math.prod(map(int, machine["tpuTopology"].split("x")))
        hosts = chips // int(machine["machineType"][-2])
        for host in range(hosts):
            variables = {entry["name"]: entry["value"] for entry in container.get("env", ())}
            variables |= {
                "TPU_WORKER_ID": str(host),
                "TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * hosts),
            }
            log = self.folder / f"worker-{len(self.processes)}"
            self.processes[job["name"], host] = start_container(
                container["command"], variables, log
            )
        job["state"] = "JOB_STATE_RUNNING"
