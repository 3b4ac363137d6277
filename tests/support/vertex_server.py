"""Stands in for Vertex AI. Every request is parsed with the SDK's own message types."""

import datetime
import json
import re
import urllib.parse

from google.cloud import aiplatform_v1 as types
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from support.loopback import Loopback, Refusal, page_of

PARENT = "projects/my-project/locations/us-central1"
KINDS = {
    "pipelineJobs": (types.PipelineJob, "PIPELINE_STATE_PENDING"),
    "schedules": (types.Schedule, "ACTIVE"),
    "customJobs": (types.CustomJob, "JOB_STATE_PENDING"),
}
_FLAT = {"1t": "1x1", "8t": "2x4", "4t": "2x2 2x4 4x4 4x8 8x8 8x16 16x16"}
# As Vertex's documentation lists them.
TOPOLOGIES = {
    **{f"ct5lp-hightpu-{size}": shapes for size, shapes in _FLAT.items()},
    **{f"ct6e-standard-{size}": shapes for size, shapes in _FLAT.items()},
    "tpu7x-standard-4t": "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16",
}


def check_labels(labels):
    for key, value in labels.items():
        assert re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key), key
        assert re.fullmatch(r"[a-z0-9_-]{0,63}", value), value


def check_custom_job(body):
    job = types.CustomJob.from_json(json.dumps(body))
    check_labels(job.labels)
    pools = job.job_spec.worker_pool_specs
    machine = pools[0].machine_spec
    assert pools[0].replica_count == 1
    if machine.machine_type == "cloud-tpu":
        assert machine.accelerator_count == 8 or machine.accelerator_count % 32 == 0
    elif not machine.accelerator_type.name.startswith("NVIDIA"):
        assert machine.tpu_topology in TOPOLOGIES[machine.machine_type].split()
        assert len(pools) == 1 and not machine.accelerator_count


def check_pipeline_job(body):
    check_labels(body["labels"])
    spec = json_format.ParseDict(body["pipelineSpec"], pipeline_spec_pb2.PipelineSpec())
    assert set(body["runtimeConfig"]["parameterValues"]) <= set(
        spec.root.input_definitions.parameters
    )
    assert body["runtimeConfig"]["gcsOutputDirectory"].startswith("gs://")


def finished(kind):
    response = {"@type": f"type.googleapis.com/google.cloud.aiplatform.v1.{kind}"}
    return {"name": f"{PARENT}/operations/1", "done": True, "response": response}


class VertexServer(Loopback):
    def __init__(self):
        super().__init__()
        self.items = {kind: [] for kind in KINDS}
        self.runs, self.schedules, self.jobs = self.items.values()
        self.models = []  # the versions of one
        self.endpoint = None
        self.splits = []  # each traffic split that it has had, by the models' display names
        self.settings = [
            f"vertex.endpoint={self.url}",
            "vertex.project=my-project",
            "vertex.region=us-central1",
        ]

    def finish(self, state):
        self.runs[-1]["state"] = f"PIPELINE_STATE_{state}"
        self.runs[-1]["jobDetail"] = {"taskDetails": [{"taskName": "train", "state": state}]}

    def error(self, status, message):
        return {"error": {"code": status, "message": message}}

    def answer(self, request):
        if f"{PARENT}/models" in request.path:
            return self._model(request, urllib.parse.unquote(request.path).rpartition("/")[2])
        if f"{PARENT}/endpoints" in request.path:
            return self._endpoint(request, request.path.partition(":")[2])
        match = re.fullmatch(rf"/v1/({PARENT}/(\w+)(/[^:]+)?)(?::(\w+))?", request.path)
        name, kind, is_one, verb = match.groups()
        if not is_one:
            return (
                self._list(kind, request.query)
                if request.method == "GET"
                else self._create(kind, request)
            )
        item = next((item for item in self.items[kind] if item["name"] == name), None)
        if not item:
            raise Refusal(404, f"{name} not found")
        if request.method == "DELETE":
            self.items[kind].remove(item)
            return {"name": f"{name}/operations/1", "done": True}
        if verb == "cancel":
            item["state"] = f"{'JOB' if kind == 'customJobs' else 'PIPELINE'}_STATE_CANCELLED"
        elif verb:
            assert not json.loads(request.body).get("catchUp")
            item["state"] = {"pause": "PAUSED", "resume": "ACTIVE"}[verb]
        return {} if verb else item

    def _model(self, request, last):
        if last == "models:upload":
            upload = types.UploadModelRequest.from_json(request.body)
            assert bool(upload.parent_model) == bool(self.models) != bool(upload.model_id)
            self.models.append(
                {**json.loads(request.body)["model"], "versionId": str(len(self.models) + 1)}
            )
            assert bool(upload.model.artifact_uri) <= bool(upload.model.container_spec.image_uri)
            first = ["default"] * (len(self.models) == 1)
            self._alias(self.models[-1], [*upload.model.version_aliases, *first])
            return finished("UploadModelResponse")
        wanted, _, verb = last.partition("@")[2].partition(":")
        for model in self.models:
            if wanted in (model["versionId"], *model["versionAliases"]):
                if verb == "mergeVersionAliases":
                    self._alias(
                        model,
                        types.MergeVersionAliasesRequest.from_json(request.body).version_aliases,
                    )
                return model
        raise Refusal(404, f"{last} not found")

    def _endpoint(self, request, verb):
        """With the rules that the SDK's documentation of each request gives."""
        if request.path.endswith("/endpoints"):
            assert re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", request.query["endpointId"])
            check_labels(types.Endpoint.from_json(request.body).labels)
            if self.endpoint:
                raise Refusal(409, "already exists")
            name = f"{PARENT}/endpoints/{request.query['endpointId']}"
            self.endpoint = json.loads(request.body) | {"name": name, "etag": "0"}
            self.endpoint |= {"deployedModels": [], "trafficSplit": {}}
            return finished("Endpoint")
        if not (endpoint := self.endpoint) or endpoint["name"] not in request.path:
            raise Refusal(404, "no such endpoint")
        if request.method == "GET":
            return json.loads(json.dumps(endpoint))
        deployed, reply = {it["id"]: it for it in endpoint["deployedModels"]}, endpoint
        if verb == "deployModel":
            assert not types.DeployModelRequest.from_json(request.body).traffic_split
            model = json.loads(request.body)["deployedModel"]
            assert re.fullmatch(r"[0-9]{1,10}", model["id"])
            assert model["dedicatedResources"]["minReplicaCount"] >= 1
            version = model["model"].rpartition("@")[2]
            assert self.models[int(version) - 1]["containerSpec"]["imageUri"]
            if model["id"] in deployed:
                raise Refusal(409, "already exists")
            endpoint["deployedModels"].append(model | {"modelVersionId": version})
            reply = finished("DeployModelResponse")
        elif verb == "undeployModel":
            key = types.UndeployModelRequest.from_json(request.body).deployed_model_id
            if endpoint["trafficSplit"].get(key) or key not in deployed:
                raise Refusal(400, "it has traffic, or is not deployed")
            endpoint["deployedModels"].remove(deployed[key])
            reply = finished("UndeployModelResponse")
        else:
            change = types.Endpoint.from_json(request.body)
            assert request.query["updateMask"] == "trafficSplit"
            if change.etag != endpoint["etag"]:
                raise Refusal(409, "the etag is stale")
            split = endpoint["trafficSplit"] = dict(change.traffic_split)
            assert not split or sum(split.values()) == 100
            self.splits.append({deployed[key]["displayName"]: it for key, it in split.items()})
        endpoint["etag"] = str(len(self.requests))
        return reply

    def _alias(self, model, aliases):
        assert all(re.fullmatch(r"[a-z][a-zA-Z0-9-]{0,126}[a-z0-9]", alias) for alias in aliases)
        for other in self.models:
            rest = [alias for alias in other["versionAliases"] if alias not in aliases]
            other["versionAliases"] = rest + list(aliases) * (other is model)

    def _list(self, kind, query):
        found = self.items[kind][:: -1 if query.get("orderBy") == "create_time desc" else 1]
        for term in query["filter"].split(" AND "):
            label, value = re.fullmatch(r'(?:labels\.([\w-]+)|display_name)="(.*)"', term).groups()
            found = [
                i for i in found if (i["labels"].get(label) if label else i["displayName"]) == value
            ]
        items, token = page_of(found, query.get("pageToken"))
        return {kind: items, "nextPageToken": token}

    def _create(self, kind, request):
        message, state = KINDS[kind]
        parsed = message.from_json(request.body)
        body = json_format.MessageToDict(message.pb(parsed))
        name = str(len(self.requests))
        if kind == "customJobs":
            check_custom_job(body)
        elif kind == "schedules":
            assert re.fullmatch(r"TZ=\S+( [-0-9*,]+){5}", parsed.cron)
            assert parsed.max_concurrent_run_count
            check_pipeline_job(body["createPipelineJobRequest"]["pipelineJob"])
        else:
            check_pipeline_job(body)
            name = request.query["pipelineJobId"]
            assert re.fullmatch(r"[a-z][-a-z0-9]{0,127}", name)
            if any(item["name"].endswith(f"/{name}") for item in self.runs):
                raise Refusal(409, "already exists")
        now = datetime.datetime.now(datetime.UTC).isoformat()
        body |= {"name": f"{PARENT}/{kind}/{name}", "state": state, "createTime": now}
        self.items[kind].append(body)
        return body
