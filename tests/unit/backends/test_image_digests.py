"""Images are looked up in a real registry."""

import base64
import hashlib
import json
import secrets

import pytest
import requests

import tpuflow
from support.servers import free_port, image_registry
from tpuflow.backends.doctor import diagnose
from tpuflow.config.settings_file import load_settings

pytestmark = pytest.mark.full
LOGIN = ("tester", "s3cret")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with image_registry(tmp_path_factory.mktemp("registry"), *LOGIN) as host:
        yield host


@pytest.fixture(autouse=True)
def login(registry, config):
    stored = {"auths": {registry: {"auth": base64.b64encode(":".join(LOGIN).encode()).decode()}}}
    (file := config.parent / ".docker/config.json").parent.mkdir()
    file.write_text(json.dumps(stored))
    return file


def push(registry, tag):
    """Return the registry's own digest of a new image."""
    url, blob = f"http://{registry}/v2/ml/flow", json.dumps({"build": secrets.token_hex()}).encode()
    digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
    upload = requests.post(f"{url}/blobs/uploads/", auth=LOGIN).headers["Location"]
    requests.put(f"{upload}&digest={digest}", blob, auth=LOGIN).raise_for_status()
    kind = "application/vnd.oci.image"
    config = {"mediaType": f"{kind}.config.v1+json", "digest": digest, "size": len(blob)}
    manifest = {"schemaVersion": 2, "config": config, "layers": []}
    headers = {"Content-Type": f"{kind}.manifest.v1+json"}
    reply = requests.put(f"{url}/manifests/{tag}", json=manifest, headers=headers, auth=LOGIN)
    return reply.headers["Docker-Content-Digest"]


def sent(server):
    bodies = b"".join(request.body for request in server.requests).decode()
    server.requests.clear()
    return bodies


def test_a_tag_that_is_built_again_gives_runs_and_schedules_the_new_digest(
    connect, server, registry
):
    client = connect(f"image={registry}/ml/flow:1")
    for _ in range(2):
        digest = push(registry, "1")
        client.submit()
        client.schedule("0 3 * * *")
        bodies = sent(server)
        assert f"{registry}/ml/flow@{digest}" in bodies
        assert "ml/flow:1" not in bodies and "s3cret" not in bodies
    assert len(server.schedules) == 1


@pytest.mark.parametrize("name", ["ml/flow:never", "ml/other:1", f"ml/flow@sha256:{'0' * 64}"])
def test_an_image_that_was_never_pushed_is_refused(connect, server, registry, config, target, name):
    push(registry, "1")
    client = connect(image := f"image={registry}/{name}")
    for action in (client.submit, client.upload, lambda: client.schedule("0 3 * * *")):
        with pytest.raises(tpuflow.InputError, match=r"^image: .* has no .*`tpuflow image`"):
            action()
    assert not server.requests
    settings = load_settings(config, [*server.settings, image])
    assert diagnose(settings, "train", target)["image"].state == "failed"
    assert client.submit(skip_checks=True).going


@pytest.mark.parametrize("why", ["answered 401", "cannot be reached", "names no registry"])
def test_without_a_definite_answer_the_tag_is_kept(connect, server, registry, login, capsys, why):
    login.unlink()
    host = {"a": registry, "c": f"127.0.0.1:{free_port()}", "n": "localhost"}[why[0]]
    assert connect(f"image={host}/ml/flow:never").submit().going
    assert f"{host}/ml/flow:never" in sent(server) and why in capsys.readouterr().err


def test_a_dry_run_asks_no_registry(connect, registry):
    shown = connect(f"image={registry}/ml/flow:never").preview()
    assert "ml/flow:never" in json.dumps(shown["job"])
