"""A real kube-apiserver with its Job controller and garbage collector, but no nodes."""

import contextlib
import gzip
import json
import secrets
import subprocess

import requests

from support.command import ROOT
from support.contracts import contract
from support.servers import eventually, free_port, running

PATHS = {
    "pods": "api/v1",
    "services": "api/v1",
    "secrets": "api/v1",
    "persistentvolumeclaims": "api/v1",
    "jobs": "apis/batch/v1",
    "workflows": "apis/argoproj.io/v1alpha1",
    "jobsets": "apis/jobset.x-k8s.io/v1alpha2",
    "inferenceservices": "apis/serving.kserve.io/v1beta1",
}
KSERVE_CRD = "inferenceservice-crd-*.yaml.gz"
ANY_KIND = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %(plural)s.%(group)s}
spec:
  group: %(group)s
  scope: Namespaced
  names: {kind: %(kind)s, plural: %(plural)s}
  versions:
    - name: %(version)s
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def definition(kind, packed):
    """Without a packed one, the kind takes any fields."""
    _, group, version = PATHS[plural := f"{kind.lower()}s"].split("/")
    loose = ANY_KIND % {"kind": kind, "plural": plural, "group": group, "version": version}
    return gzip.decompress(packed.read_bytes()).decode() if packed else loose


class ApiServer:
    def __init__(self, folder, port):
        self.folder, self.url, self.token = folder, f"https://127.0.0.1:{port}", secrets.token_hex()
        self.certificate = str(folder / "certs/apiserver.crt")
        self.admin = self.kubeconfig("admin", self.token)

    def kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": self.certificate}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return str(self.folder / f"{name}.kubeconfig")

    def kubectl(self, *arguments, given=None):
        command = ["kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache"]
        done = subprocess.run([*command, *arguments], input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def request(self, method, path, body=None, token=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self.token}",
            "Content-Type": f"application/{kind}",
        }
        return requests.request(
            method, f"{self.url}/{path}", json=body, headers=headers, verify=self.certificate
        )

    def install(self, kind, packed=None):
        self.kubectl("create", "-f", "-", given=definition(kind, packed))
        plural = f"{kind.lower()}s"
        eventually(lambda: self.request("GET", f"{PATHS[plural]}/{plural}").ok)


class Namespace:
    """One where steps run as `pipeline-runner`, with no rights but those in deploy/."""

    def __init__(self, server, name=""):
        self.server, self.name = server, name or f"team-{secrets.token_hex(3)}"
        server.kubectl("create", "namespace", self.name)
        self.kubectl("apply", "-f", str(ROOT / "deploy/rbac.yaml"))
        self.kubectl("create", "serviceaccount", "pipeline-runner")
        self.token = self.kubectl("create", "token", "pipeline-runner").strip()
        self.kubeconfig = server.kubeconfig(self.name, self.token)

    def kubectl(self, *arguments):
        return self.server.kubectl("-n", self.name, *arguments)

    def request(self, method, plural, rest="", body=None, token=None):
        return self.server.request(
            method, f"{PATHS[plural]}/namespaces/{self.name}/{plural}{rest}", body, token
        )

    def list(self, plural):
        return self.request("GET", plural).json()["items"]

    def workers(self):
        return [pod for pod in self.list("pods") if "ownerReferences" in pod["metadata"]]

    def set_status(self, plural, found, status):
        self.request("PATCH", plural, f"/{found['metadata']['name']}/status", {"status": status})

    def grant(self, account, *rights):
        """Each right is such as `get,list pods`."""
        for right in rights:
            name, (verbs, kind) = f"role-{secrets.token_hex(4)}", right.split()
            plural, _, group = kind.partition(".")
            rule = {"apiGroups": [group], "resources": [plural], "verbs": verbs.split(",")}
            role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "rules": [rule]}
            role = json.dumps(role | {"metadata": {"name": name}})
            self.server.kubectl("-n", self.name, "create", "-f", "-", given=role)
            subject = f"--serviceaccount={self.name}:{account}"
            self.kubectl("create", "rolebinding", name, f"--role={name}", subject)

    def step_environment(self, pod):
        """Make a step's pod, and return what KFP would give the process in it."""
        spec = {
            "serviceAccountName": "pipeline-runner",
            "containers": [{"name": "main", "image": "x"}],
        }
        self.request("POST", "pods", body={"metadata": {"name": pod}, "spec": spec})
        return {"KUBECONFIG": self.kubeconfig, "KFP_POD_NAME": pod, "TPUFLOW_TARGET": "kubeflow"}


@contextlib.contextmanager
def api_server(folder, job_sets):
    etcd, peer, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    server = ApiServer(folder, port)
    (folder / "tokens").write_text(f"{server.token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    store = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer}
    api = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": "certs",
        "service-account-key-file": "key",
        "service-account-signing-key-file": "key",
        "service-account-issuer": "https://kubernetes.default.svc",
        "token-auth-file": "tokens",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",
    }
    controllers = {
        "kubeconfig": server.admin,
        "controllers": "garbage-collector-controller,job-controller",
        "leader-elect": "false",
        "secure-port": 0,
    }

    def start(program, options):
        return running(folder, program, *(f"--{key}={value}" for key, value in options.items()))

    with start("etcd", store), start("kube-apiserver", api):
        eventually(lambda: server.request("GET", "readyz").ok, ignoring=[OSError])
        if job_sets:  # before the garbage collector starts, which is slow to notice new kinds
            server.install("JobSet", contract("jobset-crd-*.yaml.gz"))
        with start("kube-controller-manager", controllers):
            yield server
