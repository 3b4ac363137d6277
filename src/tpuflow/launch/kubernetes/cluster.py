"""The few calls that tpuflow makes to a Kubernetes API server, with plain dicts."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubernetes import client, config

from tpuflow.core import service_calls
from tpuflow.core.errors import TpuflowError
from tpuflow.core.labels import JOB_LABEL
from tpuflow.core.service_calls import Service, ServiceError

Object = dict[str, Any]
GROUPS = {
    "jobsets": ("jobset.x-k8s.io", "v1alpha2"),
    "jobs": ("batch", "v1"),
    "workflows": ("argoproj.io", "v1alpha1"),
    "inferenceservices": ("serving.kserve.io", "v1beta1"),
}
FIELD_MANAGER = "tpuflow"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def _reply_of(error: Exception) -> tuple[int, str] | None:
    if not isinstance(error, client.ApiException):
        return None
    try:
        return error.status, json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):
        return error.status, str(error.reason)


API = Service(
    "The Kubernetes API", _reply_of, {403: "If a permission is missing, apply deploy/rbac.yaml."}
)
_ADMISSION = Service(API.name, _reply_of, {})


class Cluster:
    def __init__(self, namespace: str) -> None:
        """In a step's pod, the namespace is the pod's own."""
        options = client.Configuration()
        self.namespace = namespace or "kubeflow"
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(options)
                if "KFP_POD_NAME" in os.environ:
                    self.namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=options)
        except config.ConfigException as error:
            raise TpuflowError(f"There is no way into the Kubernetes API: {error}") from None
        options.retries = False  # ours know which requests are safe to repeat
        self.host = options.host
        self.api = api = client.ApiClient(options)
        self._objects, self._core = client.CustomObjectsApi(api), client.CoreV1Api(api)
        self._batch = client.BatchV1Api(api)

    @functools.cached_property
    def has_job_sets(self) -> bool:
        try:
            self._list("jobsets", limit=1)
        except ServiceError as error:
            if error.status in (403, 404):
                return False
            raise
        return True

    def get(self, plural: str, name: str) -> Object | None:
        read = self._objects.get_namespaced_custom_object
        return API.find(lambda: parsed(read, *self._path(plural), name))

    def create(self, plural: str, body: Object) -> Object:
        """Safe to repeat, because the name can be taken only once."""
        send = self._objects.create_namespaced_custom_object
        try:
            return API.call(
                lambda: parsed(send, *self._path(plural), body, field_validation="Strict")
            )
        except ServiceError as error:
            if error.status == 409 and (found := self.get(plural, body["metadata"]["name"])):
                return found
            raise

    def apply(self, plural: str, body: Object, dry_run: bool = False) -> None:
        """Server-side, so that the fields which others have set stay."""
        query = [("force", "true"), *[("dryRun", "All")] * dry_run]
        # The server reads it as YAML, which lacks JSON's way to escape a character beyond U+FFFF.
        content, kind = json.dumps(body, ensure_ascii=False), "apply-patch+yaml; charset=utf-8"
        self._patch(plural, body["metadata"]["name"], content.encode(), kind, query)

    def patch(self, plural: str, name: str, change: Object) -> None:
        self._patch(plural, name, change, "merge-patch+json", [])

    def delete(self, plural: str, name: str) -> None:
        send = self._objects.delete_namespaced_custom_object
        API.find(lambda: parsed(send, *self._path(plural), name, propagation_policy="Background"))

    def delete_labelled(self, labels: Mapping[str, str]) -> int:
        selector = ",".join(map("=".join, labels.items()))
        deleted = set()
        for plural in ("jobsets", "jobs") if self.has_job_sets else ("jobs",):
            for found in self._list(plural, label_selector=selector):
                self.delete(plural, found["metadata"]["name"])
                deleted.add(found["metadata"]["labels"].get(JOB_LABEL))
        return len(deleted)

    def jobs(self, selector: str) -> list[Object]:
        return self._list("jobs", label_selector=selector)

    def set_deadline(self, job: str, seconds: int) -> None:
        send, change = (
            self._batch.patch_namespaced_job,
            {"spec": {"activeDeadlineSeconds": seconds}},
        )
        API.find(lambda: parsed(send, job, self.namespace, change))

    def pods(self, selector: str) -> list[Object]:
        read = self._core.list_namespaced_pod
        return API.call(lambda: parsed(read, self.namespace, label_selector=selector))["items"]

    def own_pod(self) -> Object | None:
        name = os.environ["KFP_POD_NAME"]
        return API.find(lambda: parsed(self._core.read_namespaced_pod, name, self.namespace))

    def own_workflow(self) -> Object | None:
        labels = (self.own_pod() or {}).get("metadata", {}).get("labels", {})
        name = labels.get("workflows.argoproj.io/workflow")
        return self.get("workflows", name) if name else None

    def log_tail(self, pod: str, container: str, lines: int) -> str:
        read = functools.partial(
            self._core.read_namespaced_pod_log, pod, self.namespace, **service_calls.UNPARSED
        )
        content = API.once(lambda: read(container=container, tail_lines=lines).data)
        return content.decode(errors="replace")

    def objection_to(self, pod: Object) -> str:
        """Say why admission would refuse a pod. A Job's controller says so only in its events."""
        send = self._core.create_namespaced_pod
        try:
            _ADMISSION.call(lambda: parsed(send, self.namespace, pod, dry_run="All"))
        except ServiceError as error:
            if error.may_pass:
                raise
            unasked = "cannot create resource" in str(error) or "support dry run" in str(error)
            return "" if unasked else str(error)
        return ""

    def service(self, name: str) -> Object | None:
        return API.find(lambda: parsed(self._core.read_namespaced_service, name, self.namespace))

    def create_service(self, body: Object) -> None:
        try:
            API.call(lambda: parsed(self._core.create_namespaced_service, self.namespace, body))
        except ServiceError as error:
            if error.status != 409:
                raise

    def _list(self, plural: str, **query: Any) -> list[Object]:
        read = self._objects.list_namespaced_custom_object
        return API.call(lambda: parsed(read, *self._path(plural), **query))["items"]

    def _patch(
        self, plural: str, name: str, body: Object | bytes, kind: str, query: list[tuple[str, str]]
    ) -> None:
        """The client's own method knows only one kind of patch."""
        group, version, namespace, _ = self._path(plural)
        send = functools.partial(
            parsed,
            self.api.call_api,
            f"/apis/{group}/{version}/namespaces/{namespace}/{plural}/{name}",
            "PATCH",
            query_params=[("fieldManager", FIELD_MANAGER), ("fieldValidation", "Strict"), *query],
            header_params={"Content-Type": f"application/{kind}"},
            body=body,
            auth_settings=["BearerToken"],
            _return_http_data_only=True,
        )
        API.call(send)

    def _path(self, plural: str) -> tuple[str, ...]:
        return *GROUPS[plural], self.namespace, plural


def parsed(method: Any, *arguments: Any, **options: Any) -> Object:
    return json.loads(method(*arguments, **options, **service_calls.UNPARSED).data)
