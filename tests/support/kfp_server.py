"""Stands in for the Kubeflow Pipelines API server, held to its published schema.

Like the real one, it gives a failed run no message. The causes are in its Argo workflow.
"""

import email
import functools
import json
import re
import uuid
import zlib

import jsonschema
import kfp_server_api
import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from support.contracts import contract
from support.loopback import Loopback, Refusal, page_of

PREFIX = "/pipeline/apis/v2beta1/"
KINDS = {
    "experiments": ("experiment_id", "experiments", "V2beta1Experiment"),
    "pipelines": ("pipeline_id", "pipelines", "V2beta1Pipeline"),
    "versions": ("pipeline_version_id", "pipeline_versions", "V2beta1PipelineVersion"),
    "runs": ("run_id", "runs", "V2beta1Run"),
    "recurringruns": ("recurring_run_id", "recurringRuns", "V2beta1RecurringRun"),
}


@functools.cache
def swagger():
    if not (file := contract("kfp-api-v2beta1.swagger.json")):
        return None
    document = json.loads(file.read_text())
    for definition in document["definitions"].values():
        if definition.get("properties"):
            definition.setdefault("additionalProperties", False)
    return document


def hold_to_schema(request, reply):
    path, method = request.path.removeprefix("/pipeline"), request.method.lower()
    matches = [
        (template.count("{"), operations[method])
        for template, operations in swagger()["paths"].items()
        if method in operations and re.fullmatch(re.sub(r"\{.*?\}", "[^/:]+", template), path)
    ]
    operation = min(matches, key=lambda match: match[0])[1]
    parameters = operation.get("parameters", ())
    assert set(request.query) <= {p["name"] for p in parameters if p["in"] == "query"}
    checks = [(json.loads(request.body), p["schema"]) for p in parameters if p["in"] == "body"]
    for value, schema in [*checks, (reply, operation["responses"]["200"]["schema"])]:
        jsonschema.Draft4Validator(schema | {"definitions": swagger()["definitions"]}).validate(
            value
        )


class KfpServer(Loopback):
    def __init__(self):
        super().__init__()
        self.items = {kind: [] for kind in KINDS}
        self.specs, self.nodes, self.logs = {}, {}, {}
        self.settings = [f"kubeflow.host={self.url}/pipeline", "kubeflow.namespace=team"]

    @property
    def runs(self):
        return self.items["runs"]

    @property
    def schedules(self):
        return self.items["recurringruns"]

    def finish(self, state):
        self.runs[-1]["state"] = state
        tasks = [{"display_name": name, "state": state} for name in ("train-driver", "train")]
        self.runs[-1]["run_details"] = {"task_details": tasks}

    def add_pod(self, path, phase, message="", log=""):
        """Add to the last run's workflow a pod such as `train(0).executor(0)`."""
        nodes, name = self.nodes.setdefault(self.runs[-1]["run_id"], {}), f"flow(0).root(0).{path}"
        number = zlib.crc32(name.encode())
        template = "system-container-impl" if "executor" in path else "system-container-driver"
        nodes[f"flow-{number}"] = {
            "id": f"flow-{number}",
            "name": name,
            "type": "Pod",
            "templateName": template,
            "phase": phase,
            "message": message,
            "finishedAt": f"00:{len(nodes):02}",
        }
        self.logs[f"flow-{template}-{number}"] = log

    def error(self, status, message):
        return {"code": 2, "message": message}

    def answer(self, request):
        if old := re.fullmatch(r"/pipeline/apis/v1beta1/runs/([^/]+)", request.path):
            nodes = self.nodes.get(self._get("runs", old[1])["run_id"], {})
            names = {"name": "flow", "namespace": "team"}
            workflow = json.dumps({"metadata": names, "status": {"nodes": nodes}})
            return {"pipeline_runtime": {"workflow_manifest": workflow}}
        if request.path.startswith("/pipeline/apis/v1alpha1/"):  # with the status 200
            return {"error_message": "Failed to read logs due to error opening log stream"}
        if request.path == "/pipeline/k8s/pod/logs":  # the UI's server has this one
            return self.logs[request.query["podname"]].encode()
        if not request.path.startswith(PREFIX):
            raise Refusal(404, "Not Found")
        reply = self._route(request, *request.path.removeprefix(PREFIX).split("/"))
        if swagger():
            hold_to_schema(request, reply)
        return reply

    def _route(self, request, kind, name="", inner=""):
        if name == "upload_version":
            return self._upload(request)
        if inner:
            return self._list(inner, request.query | {"pipeline_id": name})
        if not name and request.method == "GET":
            assert request.query.get("namespace"), "a multi-user server needs one"
            return self._list(kind, request.query)
        if not name:
            return self._create(kind, json.loads(request.body))
        name, _, verb = name.partition(":")
        item = self._get(kind, name)
        if request.method == "DELETE":
            self.items[kind].remove(item)
        elif verb == "terminate":
            if item["state"] not in ("PENDING", "RUNNING"):
                raise Refusal(400, "Failed to terminate a run: Row not found")
            item |= {"state": "FAILED", "state_history": [{"state": "CANCELING"}]}
        elif verb:
            item["status"] = {"enable": "ENABLED", "disable": "DISABLED"}[verb]
        return item if request.method == "GET" else {}

    def _get(self, kind, name):
        if not (found := [item for item in self.items[kind] if item[KINDS[kind][0]] == name]):
            raise Refusal(404, f"{name} not found")
        return found[0]

    def _list(self, kind, query):
        wanted = {k: query[k] for k in ("pipeline_id", "experiment_id", "namespace") if k in query}
        for predicate in json.loads(query.get("filter", '{"predicates": []}'))["predicates"]:
            assert predicate["operation"] == "EQUALS"
            wanted[predicate["key"]] = predicate["stringValue"]
        found = [i for i in self.items[kind] if all(i.get(k, v) == v for k, v in wanted.items())]
        found = found[::-1] if query.get("sort_by") == "created_at desc" else found
        items, token = page_of(found, query.get("page_token"))
        return {KINDS[kind][1]: items, "next_page_token": token} if items else {}

    def _create(self, kind, body):
        assert set(body) <= set(getattr(kfp_server_api, KINDS[kind][2]).attribute_map.values())
        if kind in ("runs", "recurringruns"):
            self._get("experiments", body["experiment_id"])
            spec = self.specs[body["pipeline_version_reference"]["pipeline_version_id"]]
            assert set(body["runtime_config"]["parameters"]) <= set(
                spec.root.input_definitions.parameters
            )
            if (
                max(json.dumps([body, json_format.MessageToDict(spec)], ensure_ascii=False))
                > "\uffff"
            ):
                raise Refusal(500, "Error 1366 (HY000): Incorrect string value")
            body |= {"state": "PENDING"} if kind == "runs" else {"status": f"{body['mode']}D"}
        elif any(item["display_name"] == body["display_name"] for item in self.items[kind]):
            raise Refusal(409, "already exists")
        body |= {KINDS[kind][0]: str(uuid.uuid4()), "created_at": "2026-01-01T00:00:00Z"}
        self.items[kind].append(body)
        return body

    def _upload(self, request):
        header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        [file] = email.message_from_bytes(header + request.body).get_payload()
        assert file.get_filename().endswith(".yaml")
        document, *platform = yaml.safe_load_all(file.get_payload(decode=True))
        if re.search(r'"keyToEnv": \[[^]]*\], "optional"', json.dumps(platform, sort_keys=True)):
            raise Refusal(400, 'unknown field "optional"')  # as before 2.15
        pipeline = self._get("pipelines", request.query["pipelineid"])
        fields = {"display_name": request.query["name"], "pipeline_id": pipeline["pipeline_id"]}
        version = self._create("versions", fields)
        spec = json_format.ParseDict(document, pipeline_spec_pb2.PipelineSpec())
        self.specs[version["pipeline_version_id"]] = spec
        return version
