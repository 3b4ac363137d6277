import base64

import google.auth
import pytest
from google.auth.credentials import AnonymousCredentials

from support.data import customers, write_csv
from support.runs import settings_for, whole_run
from support.webhook import Webhook
from tpuflow.components.notify import webhook, work
from tpuflow.components.notify.component import notify
from tpuflow.config.run_form import as_document
from tpuflow.core import service_calls
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.preflight import checks


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(service_calls, "DELAYS", (0.001,) * 4)
    with Webhook() as server:
        monkeypatch.setenv("ALERTS_URL", server.url)
        yield server


@pytest.fixture
def settings(tmp_path):
    source = write_csv(tmp_path / "a.csv", customers(50))
    return settings_for(source, tmp_path / "s", "data.label=plan", "notify.webhook=ALERTS_URL")


@pytest.mark.parametrize(
    ("form", "step", "said"),
    [
        ({"data_source": "/no/such.csv"}, "resolve", "/no/such.csv does not exist"),
        ({"overrides": "train.stepz=1"}, "resolve", "unknown setting"),
        ({"overrides": "notify.webhook="}, "resolve", "fixed when compiling"),
        ({"overrides": "data.label=<!channel>"}, "prepare", "data.label"),
    ],
)
def test_a_failure_is_sent_once_with_its_cause(hook, settings, form, step, said):
    with pytest.raises(InputError):
        whole_run(settings, given={"default_run_id": "job"}, **form)
    for _ in range(2):
        notify(as_document(settings), "job", overrides=form.get("overrides", ""))
    [message] = hook.messages
    assert (message["events"], message["run_id"], message["step"]) == (["failure"], "one", step)
    assert said in message["error"] and said in message["text"] and "<" not in message["text"]


def test_a_step_that_left_nothing_is_told_of_by_the_platform(hook, settings, monkeypatch):
    notify(as_document(settings), "job", status={"state": "SUCCEEDED"})
    notify(
        as_document(settings), "job", status={"state": "FAILED", "error": {"message": "extract"}}
    )
    nodes = [
        {"name": "w.root.handler", "type": "DAG", "phase": "Failed"},
        {
            "name": "w.root.handler.train(3).executor(0)",
            "type": "Pod",
            "phase": "Failed",
            "message": "OOMKilled",
        },
    ]
    monkeypatch.setattr(
        work,
        "own_workflow",
        lambda _: {"spec": {"templates": []}, "status": {"nodes": dict(enumerate(nodes))}},
    )
    monkeypatch.setattr(work, "own_node", lambda: "w.root.handler.onExit.notify.executor(0)")
    notify(as_document(settings), "job", status={"state": "RUNNING"})
    nodes[0]["phase"] = "Succeeded"
    notify(as_document(settings), "job", status={"state": "RUNNING"})
    assert [(it["step"], it["error"][:9]) for it in hook.messages] == [
        ("", "extract"),
        ("train", "OOMKilled"),
    ]


def test_a_busy_server_is_tried_again_and_no_error_holds_the_url(hook, monkeypatch):
    hook.statuses = [503, 429]
    webhook.send("ALERTS_URL", "hello", {})
    assert hook.taken() == [{"text": "hello"}]
    hook.statuses = [302]
    with Webhook() as closed:
        pass
    for url in (hook.url, closed.url, "s3cr3t", "http://[s3cr3t"):
        monkeypatch.setenv("ALERTS_URL", url)
        with pytest.raises(TpuflowError) as refusal:
            webhook.send("ALERTS_URL", "hello", {})
        assert "s3cr3t" not in str(refusal.value) and not hook.messages


def test_the_url_may_lie_in_secret_manager(hook, monkeypatch):
    payload = {"data": base64.b64encode(f"{hook.url}\n".encode()).decode()}
    hook.pages["/v1/projects/p/secrets/alerts/versions/latest:access"] = {"payload": payload}
    monkeypatch.setattr(webhook, "SECRET_MANAGER", hook.address)
    monkeypatch.setattr(google.auth, "default", lambda _: (AnonymousCredentials(), "p"))
    webhook.send("projects/p/secrets/alerts", "hello", {})
    assert hook.messages == [{"text": "hello"}]


def test_a_url_that_would_be_stored_or_never_found_is_refused(settings):
    plain = settings_for("a", "s", "notify.webhook=https://example.com/s3cr3t")
    with pytest.raises(InputError, match="is a secret") as refusal:
        checks.check_given(plain, trains=False)
    assert "s3cr3t" not in str(refusal.value)
    for target, said in (
        ("kubeflow", "no secret gives"),
        ("vertex", "Secret Manager"),
        ("", "is not set"),
    ):
        with pytest.raises(InputError, match=said):
            checks.check_webhook(settings, target)
