"""The cluster as the doctor sees it."""

import functools
from collections.abc import Callable
from typing import Any

from kubernetes import client

from tpuflow.backends.doctor.findings import Finding
from tpuflow.config.settings import Settings
from tpuflow.core.errors import TpuflowError
from tpuflow.core.service_calls import Service, ServiceError
from tpuflow.launch.kubernetes.cluster import API, Cluster, Object, parsed

USUAL_ACCOUNTS = ("default-editor", "pipeline-runner")
_API = Service(API.name, API.reply_of, {})


def looking(
    settings: Settings, check: Callable[..., Finding], *subjects: object
) -> Callable[[], Finding]:
    """A failure names the cluster, since kubectl's may be another one that has Kubeflow too."""

    def look() -> Finding:
        found = check(view := View(settings), *subjects)
        where = f"{found.detail} That is in kubectl's cluster, {view.api.configuration.host}."
        return found._replace(detail=where) if found.state == "failed" else found

    return look


class View:
    """The cluster of kubectl's context. That it is Kubeflow's shows in the runs' account."""

    def __init__(self, settings: Settings) -> None:
        cluster, named_account = (
            Cluster(settings.kubeflow.namespace),
            settings.kubeflow.service_account,
        )
        self.api, self.namespace = cluster.api, cluster.namespace
        self.core, self.objects = client.CoreV1Api(self.api), client.CustomObjectsApi(self.api)
        read = functools.partial(self.find, self.core.read_namespaced_service_account)
        names = filter(None, (named_account, *USUAL_ACCOUNTS))
        if not (account := next(filter(None, (read(n, self.namespace) for n in names)), None)):
            raise TpuflowError(
                f"The cluster of kubectl's context has no account for runs in the namespace "
                f"{self.namespace}, so it is not the one that they go to."
            )
        self.account: Object = account
        self.account_name: str = named_account or account["metadata"]["name"]

    def ask(self, method: Any, *arguments: Any, **options: Any) -> Object:
        return _API.once(lambda: parsed(method, *arguments, **options))

    def find(self, method: Any, *arguments: Any) -> Object | None:
        try:
            return self.ask(method, *arguments)
        except ServiceError as error:
            if error.status != 404:
                raise
            return None

    def version_of(self, group: str) -> str:
        """Return nothing for a group that is not installed."""
        groups = self.ask(client.ApisApi(self.api).get_api_versions)["groups"]
        return next((g["preferredVersion"]["version"] for g in groups if g["name"] == group), "")

    def may(self, group: str, resource: str, verb: str, name: str = "") -> bool:
        """Whether the runs' account has this right."""
        namespace = self.namespace
        review = client.AuthorizationV1Api(self.api).create_namespaced_local_subject_access_review
        groups = ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        what = {"group": group, "resource": resource, "verb": verb, "name": name}
        spec = {
            "user": f"system:serviceaccount:{namespace}:{self.account_name}",
            "groups": [*groups, "system:authenticated"],
            "resourceAttributes": what | {"namespace": namespace},
        }
        body = {"metadata": {"namespace": namespace}, "spec": spec}
        return self.ask(review, namespace, body)["status"]["allowed"]
