"""Starts real servers on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import botocore.exceptions
import botocore.session

BUCKET = "bucket"


def free_port(below=65536):
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            if (port := probe.getsockname()[1]) < below:
                return port


def eventually(check, seconds=120, ignoring=()):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(*ignoring):
            if found := check():
                return found
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)


@contextlib.contextmanager
def running(folder, program, *arguments):
    assert shutil.which(program), f"{program} is not on PATH; .ci/run shows how to install it"
    with open(folder / f"{program.rpartition('/')[2]}.log", "ab") as log:
        command = [program, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def s3_server(folder):
    """Give the environment that reaches a SeaweedFS with one bucket."""
    keys = {"accessKey": "tester", "secretKey": "not-a-secret"}
    identity = {
        "name": "tester",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    options = [f"-{name}.port={port}" for name, port in ports.items()]
    options += [f"-{name}.port.grpc={free_port()}" for name in ports]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json"]
    options += ["-master.volumeSizeLimitMB=256", "-volume.max=40", "-master.telemetry=false"]
    options += ["-s3.port.iceberg=0"]
    url = f"http://127.0.0.1:{ports['s3']}"
    with running(folder, "weed", "server", *options):
        eventually(
            lambda: socket.create_connection(("127.0.0.1", ports["s3"])).close() or 1, 60, [OSError]
        )
        client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=url,
            aws_access_key_id="tester",
            aws_secret_access_key="not-a-secret",
        )
        client.create_bucket(Bucket=BUCKET)
        ready = [botocore.exceptions.ClientError]
        eventually(lambda: client.put_object(Bucket=BUCKET, Key="ready", Body=b"x"), 60, ready)
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_DEFAULT_REGION": "us-east-1",
        }


@contextlib.contextmanager
def image_registry(folder, user, password):
    """Give the host of a Docker registry that asks for this login."""
    host = f"127.0.0.1:{free_port()}"
    subprocess.run(["htpasswd", "-Bbc", folder / "users", user, password], check=True)
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "images")}},
        "http": {"addr": host},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "users")}},
    }
    (folder / "registry.yaml").write_text(json.dumps(config))
    with running(folder, "docker-registry", "serve", "registry.yaml"):
        eventually(lambda: urllib.request.urlopen(f"http://{host}/"), 60, [OSError])
        yield host


@contextlib.contextmanager
def gcs_emulator(folder):
    """Give the environment that reaches an emulator with one bucket."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = ("--host=127.0.0.1", f"--port={port}", "--in-memory", f"--default-bucket={BUCKET}")
    script = Path(__file__).with_name("gcs_emulator.py")
    with running(folder, sys.executable, "-P", script, "start", *options):
        eventually(lambda: urllib.request.urlopen(f"{url}/storage/v1/b/{BUCKET}"), 60, [OSError])
        yield {"STORAGE_EMULATOR_HOST": url}
