import json
import re
import socket
import subprocess

import pytest
from kfp import dsl

import tpuflow
from support.command import COMMAND, result_of, sets, write_config
from support.servers import eventually, free_port
from tpuflow.components.resolve.component import resolve
from tpuflow.config import run_form
from tpuflow.core.plain_http import may_carry_secrets

NEW_RUN, NEW_SCHEDULE = "POST .*/(runs|pipelineJobs)", "POST .*/(recurringruns|schedules)"
on_kubeflow = pytest.mark.parametrize("target", ["kubeflow"])
on_vertex = pytest.mark.parametrize("target", ["vertex"])


@pytest.mark.full
def test_runs_are_submitted_paged_through_and_cancelled(connect, server):
    client = connect()
    names = [client.submit(run_id=f"Run.{index}").run_id for index in range(5)]
    assert [run.run_id for run in client.runs()] == names[::-1]
    assert len(client.runs(limit=3)) == 3
    assert client.cancel("Run.1").state == "cancelled"
    assert [run.state for run in client.runs()].count("pending") == 4
    shown = client.run("Run.2")
    assert shown.id in shown.link and client.run(shown.id) == shown
    with pytest.raises(tpuflow.InputError, match="There is no run 'other'"):
        client.run("other")


@pytest.mark.full
def test_a_run_id_can_be_used_again_only_once_its_run_has_ended(connect, server):
    first = connect().submit(run_id="one")
    with pytest.raises(tpuflow.InputError, match="one is still pending"):
        connect().submit(run_id="one")
    server.finish("FAILED")
    assert connect().submit(run_id="one").id == connect().run("one").id != first.id


@pytest.mark.full
def test_scheduling_twice_leaves_one_schedule(connect, server, capsys):
    client = connect()
    assert client.schedule("0 3 * * *") == client.schedule("0 03 * * *")
    assert server.count(NEW_SCHEDULE) == 1
    assert "no predict.source" not in capsys.readouterr().err
    client.schedule("0 4 * * *", pipeline="predict")
    assert "no predict.source" in capsys.readouterr().err
    assert client.pause_schedule().paused
    connect("train.steps=7").schedule("10 10 * * sun")
    found = [(s.name, s.cron, s.paused) for s in client.schedules()]
    assert found == [
        ("flowers-2-train", "10 10 * * 0", True),
        ("flowers-2-predict", "0 4 * * *", False),
    ]
    assert len(server.schedules) == 2 and '"steps": 7' in json.dumps(server.schedules[-1])
    client.resume_schedule()
    client.delete_schedule("predict")
    assert [(s.name, s.paused) for s in client.schedules()] == [("flowers-2-train", False)]
    with pytest.raises(tpuflow.InputError, match="There is no schedule"):
        client.pause_schedule("predict")


@on_kubeflow
def test_a_kubeflow_schedule_has_seconds_first_in_the_clusters_zone(connect, server):
    with pytest.raises(tpuflow.InputError, match=r"The nearest is --cron '10 \d+ \* \* \*'"):
        connect().schedule("10 10 * * *", "Europe/Berlin")
    assert not server.requests
    connect().schedule("10 10 * * *", "Asia/Kolkata")
    [sent] = server.schedules
    assert sent["trigger"] == {"cron_schedule": {"cron": "0 40 4 * * *"}}
    assert (sent["no_catchup"], sent["max_concurrency"]) == (True, "1")
    assert sent["runtime_config"]["parameters"]["run_id"] == ""


@on_vertex
@pytest.mark.full
def test_vertex_gets_the_zone_the_identity_and_no_overlap(connect, server):
    fields = {"service_account": "a@b.iam", "network": "projects/1/global/networks/n"}
    changes = [f"vertex.{key}={value}" for key, value in fields.items()]
    client = connect(*changes, "vertex.labels.team=ml", "vertex.encryption_key=keys/k")
    client.schedule("10 10 * * *", "europe/berlin")
    client.submit()
    [sent] = server.schedules
    assert sent["cron"] == "TZ=Europe/Berlin 10 10 * * *"
    assert sent["maxConcurrentActiveRunCount"] == "1" and not sent.get("allowQueueing")
    child = client.preview()["job"]
    for job in (
        sent["createPipelineJobRequest"]["pipelineJob"],
        *server.runs,
        child | child["jobSpec"],
    ):
        assert (job["serviceAccount"], job["network"]) == tuple(fields.values())
        assert job["labels"]["team"] == "ml" and job["encryptionSpec"] == {"kmsKeyName": "keys/k"}


@on_kubeflow
@pytest.mark.full
def test_each_distinct_yaml_is_one_version(connect, server):
    versions = [connect(f"train.steps={steps}").upload().version for steps in (1, 2, 1, 3)]
    connect("train.steps=2").submit()
    assert [item["display_name"] for item in server.items["versions"]] == list(
        dict.fromkeys(versions)
    )
    assert len(set(versions)) == 3 and len(server.items["pipelines"]) == 1
    used = server.runs[0]["pipeline_version_reference"]["pipeline_version_id"]
    assert used == server.items["versions"][1]["pipeline_version_id"]


@on_vertex
@pytest.mark.full
def test_an_upload_to_vertex_is_a_template_in_the_bucket(connect, gs):
    from tpuflow.core import storage

    assert b"pipelineInfo" in storage.read(connect().upload().link)


@pytest.mark.parametrize(
    ("status", "tries", "fix"),
    [
        (401, 1, "TOKEN|gcloud auth"),
        (403, 1, "namespace|roles/"),
        (429, 5, "later"),
        (503, 5, "later"),
    ],
)
def test_a_refusal_names_its_fix_after_bounded_tries(connect, server, status, tries, fix):
    server.fail(".*", status, times=100)
    with pytest.raises(tpuflow.TpuflowError, match=f"answered {status}: .*({fix})"):
        connect().runs()
    assert len(server.requests) == tries


def test_a_dead_host_is_named(connect):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(tpuflow.TpuflowError, match=r"cannot be reached: Connection refused. Check"):
        connect(f"kubeflow.host={url}", f"vertex.endpoint={url}").submit()


@pytest.mark.parametrize(
    ("how", "after_acting"),
    [(429, False), (503, False), (503, True), (504, True), ("silence", True)],
)
def test_a_busy_server_or_a_lost_reply_makes_one_of_each(connect, server, how, after_acting):
    for pattern in (NEW_RUN, NEW_SCHEDULE, "POST .*/experiments", "POST .*/upload_version"):
        server.fail(pattern, how, after_acting=after_acting)
    run = connect().submit()
    connect().schedule("0 3 * * *")
    assert len(server.runs) == len(server.schedules) == 1
    assert connect().runs() == [run]


def test_a_request_whose_fate_is_unknown_is_not_sent_again(connect, server):
    server.fail(NEW_RUN, "silence")
    with pytest.raises(tpuflow.TpuflowError, match="may yet take effect"):
        connect().submit()
    assert server.count(NEW_RUN) == 1


@on_kubeflow
def test_a_login_page_is_explained(connect, server):
    server.fail(".*", "page")
    with pytest.raises(tpuflow.InputError, match=r"web page.*TPUFLOW_KUBEFLOW_COOKIE"):
        connect().runs()


@on_kubeflow
@pytest.mark.parametrize("way", ["token", "cookie", "in cluster", "iap"])
def test_each_way_in_reaches_the_header_and_nothing_else(
    connect, server, way, monkeypatch, tmp_path
):
    changes, header = [], ("Authorization", "Bearer s3cret")
    if way == "token":
        monkeypatch.setenv("TPUFLOW_KUBEFLOW_TOKEN", "s3cret\n")
    elif way == "cookie":
        monkeypatch.setenv("TPUFLOW_KUBEFLOW_COOKIE", "session=s3cret")
        header = ("Cookie", "session=s3cret")
    elif way == "in cluster":
        (tmp_path / "token").write_text("s3cret")
        monkeypatch.setenv("KF_PIPELINES_SA_TOKEN_PATH", str(tmp_path / "token"))
    else:
        tokens = {"the-app": ("s3cret", False)}
        monkeypatch.setattr("kfp.client.auth.get_auth_token", lambda client, *_: tokens[client])
        changes = ["kubeflow.iap_client_id=the-app"]
    connect(*changes).submit()
    assert {request.headers[header[0]] for request in server.requests} == {header[1]}
    assert not any(b"s3cret" in request.body for request in server.requests)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("image=", "image: is needed"),
        ("image=image-not-set.invalid/tpuflow:placeholder", "placeholder"),
        ("storage=/data/out", "storage: .*/data/out"),
        ("data.source=photos", "data.source: .*/photos"),
        ("accelerator=h100-8", "gpu_image: is needed"),
        ("predict.accelerator=v5e-3", "predict.accelerator: there is no"),
        ("storage=s3://bucket", "Use gs:// or a shared volume"),
        ("storage=s3://key:s3cret@bucket", "^storage: holds a password[^3]*$"),
        ("model.size=hge", "model.size"),
    ],
)
def test_what_cannot_run_there_is_refused_before_anything_is_sent(connect, server, change, message):
    for action in (lambda c: c.submit(), lambda c: c.upload(), lambda c: c.schedule("0 3 * * *")):
        with pytest.raises(tpuflow.InputError, match=message):
            action(connect(change))
    assert not server.requests


@on_kubeflow
def test_a_path_on_a_declared_volume_is_allowed(connect):
    assert connect("storage=/data/out", "kubeflow.volumes.shared=/data").submit().state == "pending"
    with pytest.raises(tpuflow.InputError, match="no volume holds"):
        connect("storage=/database", "kubeflow.volumes.shared=/data").submit()


@pytest.mark.full
def test_a_dry_run_shows_what_is_then_sent_and_contacts_nothing(config, target, server, connect):
    options = (config, "--target", target, "--dry-run", *sets(*server.settings))
    shown = result_of("submit", *options, "--run-id", "one")
    timing = result_of("schedule", *options, "--cron", "0 3 * * *", "--timezone", "Asia/Tokyo")
    assert not server.requests
    assert "4x4" in json.dumps(shown["job"])
    assert [moment[10:] for moment in timing["next"]] == ["T03:00:00+09:00"] * 3
    connect().submit(run_id="one")
    same = {key: value for key, value in shown["request"].items() if "assigns" not in str(value)}
    assert len(same) > 1 and same == {key: server.runs[0][key] for key in same}
    connect().submit(run_id="two", date="2026/01/02")
    sent = json.dumps(server.runs)
    assert '"2026-01-02"' in sent and ("schedule_time_utc" in sent) == (target == "vertex")


@pytest.mark.parametrize(
    ("target", "state", "status"), [("kubeflow", "FAILED", 1), ("vertex", "SUCCEEDED", 0)]
)
@pytest.mark.full
def test_waiting_outlasts_an_outage_and_exits_with_the_outcome(
    config, target, server, state, status
):
    command = [*COMMAND, "submit", config, "--target", target, "--wait", "--json"]
    with subprocess.Popen([*command, *sets(*server.settings)], stdout=subprocess.PIPE) as waiting:
        eventually(lambda: server.count("GET .*/(runs|pipelineJobs)/.*") or waiting.poll())
        server.fail("GET .*", 503)
        server.finish(state)
        result = json.load(waiting.stdout)
    assert waiting.returncode == status
    assert (result["state"], result["steps"]) == (state.lower(), {"train": state.lower()})


@on_kubeflow
@pytest.mark.full
def test_the_other_commands(config, server, connect):
    options = ("--target", "kubeflow", *sets(*server.settings))
    assert "/pipelines/details/" in result_of("upload", config, *options)["link"]
    connect().submit(run_id="one")
    assert result_of("runs", "cancel", config, "one", *options)["state"] == "cancelled"
    shown = result_of("runs", "show", config, "one", *options)
    assert "--run-id one" in shown.pop("advice")
    assert result_of("runs", "list", config, *options)["runs"] == [shown]
    assert len(result_of("schedule", config, "--cron", "@daily", *options)["next"]) == 3
    assert result_of("schedules", "pause", config, *options)["paused"]
    assert result_of("schedules", "list", config, *options)["schedules"][0]["paused"]


@on_kubeflow
@pytest.mark.full
def test_a_schedule_is_not_replaced_under_its_run(connect, server):
    client = connect()
    first = client.schedule("0 3 * * *")
    fired = {"recurring_run_id": first.id, "state": "RUNNING", "run_id": "fired"}
    server.runs.append(
        fired | {"display_name": "nightly", "experiment_id": server.schedules[0]["experiment_id"]}
    )
    for action in (lambda: client.schedule("0 4 * * *"), client.delete_schedule):
        with pytest.raises(tpuflow.InputError, match="has a run going, fired"):
            action()
    with pytest.raises(tpuflow.InputError, match="nightly-fired is still running"):
        client.submit(run_id="nightly-fired")
    assert client.schedules() == [first]
    server.finish("SUCCEEDED")
    client.pause_schedule()
    resumed = client.resume_schedule()  # as a new one, which has missed no firing
    assert resumed.id != first.id and (resumed.revision, resumed.paused) == (first.revision, False)
    assert len(server.schedules) == 1


def test_cancelling_survives_a_lost_reply(connect, server):
    connect().submit(run_id="one")
    server.fail("POST .*:(terminate|cancel)", "silence", after_acting=True)
    assert connect().cancel("one").state == connect().cancel("one").state == "cancelled"


@on_kubeflow
def test_an_expired_iap_token_is_renewed(connect, server, monkeypatch):
    tokens = iter([("old", False), ("new", False)])
    monkeypatch.setattr("kfp.client.auth.get_auth_token", lambda *_: next(tokens))
    server.fail(".*", 401)
    assert connect("kubeflow.iap_client_id=app").runs() == []
    assert server.requests[-1].headers["Authorization"] == "Bearer new"


@pytest.mark.full
def test_staging_and_production_of_one_name_stay_apart(connect, server):
    production, staging = connect(), connect("storage=gs://bucket/staging")
    kept = production.schedule("0 3 * * *")
    staging.schedule("0 4 * * *")
    assert [found.cron for found in staging.schedules()] == ["0 4 * * *"]
    runs = [client.submit(run_id="one") for client in (production, staging)]
    assert staging.cancel("one").id == runs[1].id
    staging.delete_schedule()
    assert production.schedules() == [kept] and production.runs() == runs[:1]


@on_kubeflow
def test_text_that_kubeflow_would_refuse_or_rewrite_arrives_as_typed(connect, server):
    source = "gs://bucket/a$$b$(HOME) {{workflow.name}} [[Index]] \N{ROCKET}.csv"
    connect(f"data.source={source}", "kubeflow.secrets.s3=KEY").submit()
    sent = server.runs[0]["runtime_config"]["parameters"]["data_source"]
    assert not re.search(r"\$\$|\$\(|\{\{|\[\[", sent) and run_form.unshield(sent) == source
    with pytest.raises(tpuflow.InputError, match=r"kubeflow\.experiment: .* emoji"):
        connect("kubeflow.experiment=\N{ROCKET}").submit()


@on_kubeflow
@pytest.mark.parametrize(
    ("name", "run_id"),
    [
        ("Run of flowers-2-train-0123456789ab (5f3c2)", "flowers-2-train-1b4e28ba2f"),
        ("Bigger batches, ü!", "bigger-batches-1b4e28ba2f"),
        ("flowers-2-trainx7k2p-12-3489021734", "flowers-2-trainx7k2p-12-1b4e28ba2f"),
    ],
)
def test_a_run_from_the_ui_or_a_schedule_has_one_id_for_the_client_and_the_steps(
    connect, server, photos, tmp_path, monkeypatch, name, run_id
):
    platform_id = "1b4e28ba-2fa1-11d2-883f-0016d3cca427"
    server.runs.append({"run_id": platform_id, "display_name": name, "experiment_id": "default"})
    assert connect().run(run_id).id == platform_id
    is_scheduled = " " not in name
    workflow = name if is_scheduled else "flowers-2-train-x7k2p"
    monkeypatch.setenv("KFP_POD_NAME", f"{workflow}-system-container-impl-2980453891")
    run, text = dsl.Artifact(uri=str(tmp_path / "run")), write_config(tmp_path, photos).read_text()
    shown = "" if is_scheduled else name
    resolve(text, run, default_run_id=platform_id, run_name=shown, from_form=True)
    assert run.metadata["run_id"] == run_id


@on_kubeflow
@pytest.mark.parametrize("variable", ["TPUFLOW_KUBEFLOW_TOKEN", "TPUFLOW_KUBEFLOW_COOKIE"])
def test_no_token_travels_in_clear(connect, monkeypatch, variable):
    monkeypatch.setenv(variable, "s3cret")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it would connect"))
    for host in ("kubeflow.test", "192.0.2.1:80", "localhost.test", "localhost@kubeflow.test"):
        with pytest.raises(tpuflow.InputError, match=r"plain HTTP|holds a password"):
            connect(f"kubeflow.host=http://{host}/pipeline").runs()
    for host in ("localhost:8080", "[::1]", "ml-pipeline.kubeflow.svc.cluster.local:8888"):
        assert may_carry_secrets(f"http://{host}")
