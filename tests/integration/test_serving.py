"""The server gives the batch pipeline's results, follows the champion, and refuses bad requests."""

import functools
import gc
import gzip
import io
import json
import os
import shutil
import signal
import socket
import struct
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import requests
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import tpuflow
from support.command import write_config
from support.data import customers, write_csv
from support.families import family, reviews
from support.language import write_jsonl
from support.runs import LEARNER, whole_run
from support.samples import SAMPLES
from support.servers import eventually
from support.serving import as_command, assert_same, b64, in_thread, through_kserve
from tpuflow.cli import main
from tpuflow.components.promote.by_hand import promote_version, retire, roll_back
from tpuflow.config.settings_file import load_settings
from tpuflow.serving import app, listening

pytestmark = pytest.mark.full
ROWS = [row | {"joined": f"2024-0{1 + n % 9}-1{n % 7}"} for n, row in enumerate(customers(207))]
NEW = [{name: it for name, it in row.items() if name != "plan"} for row in ROWS[200:]]
STORED = SAMPLES / "2/storage/models"


def trained(folder, source, incoming, *changes):
    """Return the settings file, and the batch pipeline's results for `incoming`."""
    config = write_config(folder, source, *changes, f"predict.source={incoming}")
    if not (result := whole_run(settings := load_settings(config))).promoted:
        promote_version(settings, Path(result.model).name)
        result = whole_run(settings, "predict", "two")
    return config, pq.read_table(result.predictions)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    source, incoming = write_csv(folder / "a.csv", ROWS[:200]), write_csv(folder / "b.csv", NEW)
    return trained(folder, source, incoming, "data.label=plan", "data.id=code", *LEARNER)


@pytest.fixture(scope="module")
def served(table):
    with in_thread(table[0]) as server:
        yield server


@pytest.fixture(scope="module")
def loaded(table):
    return tpuflow.load_model(table[0])


def assert_kserve_gets(server, rows, batch):
    found, version = through_kserve(server, rows), server.follower.name
    assert_same(found["v1"]["predictions"], batch)
    assert found["v1"]["model_version"] == version
    assert batch.schema.metadata[b"tpuflow.model"].decode().endswith(f"/{version}")
    for reply in (found["v2"], found["v2 binary"]):
        assert (reply["version"], reply["request"]) == (version, "mine")
        assert reply["prediction"] == batch["prediction"].to_pylist()
        scores = [[row[name] for name in reply["classes"]] for row in batch["scores"].to_pylist()]
        np.testing.assert_allclose(reply["scores"], scores, atol=1e-5)
    return found


def test_kserve_gets_a_tables_predictions(served, table):
    found = assert_kserve_gets(served, NEW, table[1])
    assert found["v2"]["id"] == table[1]["id"].to_pylist() == [row["code"] for row in NEW]


def test_kserve_gets_an_images_predictions(tmp_path):
    source, changes = family("cnn", tmp_path)
    (incoming := tmp_path / "new").mkdir()
    for number, suffix in enumerate(("png", "jpg", "webp")):
        pixels = np.random.default_rng(number).integers(256, size=(9, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(incoming / f"{number}.{suffix}")
    config, batch = trained(tmp_path, source, incoming, *changes, "checkpoint.every_steps=12")
    files = [path.read_bytes() for path in sorted(incoming.iterdir())]
    with in_thread(config) as server:
        assert_kserve_gets(server, [{"image": it} for it in files], batch)
        text, pixels = b64(files[0])["b64"], np.asarray(Image.open(io.BytesIO(files[0])))
        for same in (files[0], text, f"data:image/png;base64,{text}", {"photo": files[0]}):
            assert_same(server.predictions([same]), batch[:1])
        assert_same(
            server.predictions([pixels.tolist(), (pixels / 255).tolist()]), batch.take([0, 0])
        )
        tensor = {"name": "input-0", "shape": [1, 9, 12, 3], "datatype": "UINT8"}
        reply = server.v2(tensor | {"data": pixels.ravel().tolist()}, outputs=[{"name": "score"}])
        assert reply.json()["outputs"][0]["data"] == pytest.approx([batch["score"][0].as_py()])
        white = {"name": "image", "shape": [1, 2, 2, 3]}
        assert (
            server.v2(white | {"datatype": "FP32", "data": [1] * 12}).json()
            == server.v2(white | {"datatype": "UINT8", "data": [255] * 12}).json()
            != server.v2(white | {"datatype": "UINT8", "data": [1] * 12}).json()
        )
        assert "not an image" in server.predictions([files[0], b"text"])[1]["error"]
        for wrong, cause in (("cat.png", "not base64"), ([[1, 2], [3]], "Row 1"), ([1], "height")):
            assert (reply := server.v1([wrong])).status_code == 400 and cause in reply.text


def test_kserve_gets_a_texts_predictions(tmp_path):
    source, changes = family("bert classify", tmp_path)
    rows = [{"text": row["text"]} for row in reviews(4)] + [{"text": "größer, " * 20}]
    incoming = write_jsonl(tmp_path / "new.jsonl", rows)
    config, batch = trained(tmp_path, source, incoming, *changes, "checkpoint.every_steps=12")
    with in_thread(config) as server:
        assert_kserve_gets(server, rows, batch)
        assert_same(server.predictions([row["text"] for row in rows]), batch)


@pytest.mark.parametrize(
    ("name", "rows", "changes"),
    [
        ("ratings", [{"userId": 1}, {"userId": "new"}, {"userId": None}], {"predict.top_k": 2}),
        ("text", ["1+1=", "12+30=42, and more", ""], {"predict.output": "embedding"}),
    ],
)
def test_stored_recommenders_and_embeddings(name, rows, changes):
    with in_thread(STORED / name, *(f"{key}={it}" for key, it in changes.items())) as server:
        batch = tpuflow.load_model(STORED / name, changes).predict(rows)
        assert_same(server.predictions(rows), batch)
        values = [str(row["userId"]) if name == "ratings" else row for row in rows[:2]]
        reply = server.v2({"name": "input-0", "shape": [2], "datatype": "BYTES", "data": values})
        data, wanted = reply.json()["outputs"][1]["data"], batch["prediction"].to_pylist()[:2]
        if name == "ratings":
            assert list(map(json.loads, data)) == wanted
        else:
            np.testing.assert_allclose(data, np.ravel(wanted), atol=1e-5)


def test_a_missing_value_that_is_passed_through_stays_missing():
    with in_thread(STORED / "ratings", "predict.columns=ref") as server:
        column = {"shape": [2], "datatype": "INT64"}
        inputs = (
            column | {"name": "userId", "data": [1, 2]},
            column | {"name": "ref", "data": [0, None]},
        )
        [found] = server.v2(*inputs, outputs=[{"name": "ref"}]).json()["outputs"]
    assert (found["datatype"], found["data"]) == ("BYTES", ["0", ""])


@pytest.mark.parametrize("named", ["--model={}", "--set=predict.model={}"])
def test_a_version_that_is_named_is_served(named, tmp_path, monkeypatch):
    shutil.copytree(STORED / "text", folder := tmp_path / "models/models/text")
    version, seen = next(folder.glob("adapted-*")), []
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(
        listening, "serve", lambda place, name, *_: seen.append((place.wanted, name))
    )
    CliRunner().invoke(
        main.app, ["serve", str(folder), named.format(version.name)], catch_exceptions=False
    )
    assert seen == [(str(version), "text")]


def test_a_model_that_generates_is_left_to_vllm():
    with pytest.raises(tpuflow.InputError, match="vLLM"), in_thread(STORED / "text"):
        pass


CELLS = {
    "monthly income": [
        1200.5,
        3,
        "1200,5",
        "1,250",
        "2.500,25",
        "€40",
        "NA",
        "",
        "much",
        None,
        1e39,
    ],
    "age": [30, "41", " 55 ", None, True, [1]],
    "city": ["Zürich", "ZÜRICH ", "Paris", 7, None, "NA"],
    "joined": ["2024-03-04", "13/02/2024", "03/04/2024", "02/13/2024", "soon", None],
}


@functools.cache
def alone(model, row):
    try:
        return model.predict([json.loads(row)]).to_pylist()[0]
    except tpuflow.InputError as error:
        return {"error": str(error).partition(": ")[2]}


ROW = st.fixed_dictionaries({name: st.sampled_from(cells) for name, cells in CELLS.items()})


@given(st.lists(ROW, min_size=1, max_size=3))
@example([NEW[0] | {"monthly income": it} for it in ("1.250", "2.500,25", 1.125)])
@example([NEW[0] | {"joined": it} for it in ("03/04/2024", "13/02/2024", "03.04.2024")])
def test_each_row_is_read_as_a_file_of_it_alone(served, loaded, rows):
    rows = [NEW[1] | row for row in rows]
    *found, _ = served.predictions([*rows, NEW[1]])
    for row, ours in zip(rows, found, strict=True):
        if (theirs := alone(loaded, json.dumps(row)))["error"]:
            assert ours["error"][:20] == theirs["error"][:20] and ours["prediction"] is None
        else:
            assert_same([ours], [theirs])


def metric(server, name):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
    return sum(it.value for each in families for it in each.samples if it.name == name)


def test_concurrent_requests_share_batches_and_not_their_spellings(served, monkeypatch):
    incomes = ["1.250", "1250,5", 3000, "2,000.5"] * 4
    requested = [[NEW[n % 7] | {"monthly income": it}] for n, it in enumerate(incomes)]
    singly, version = list(map(served.predictions, requested)), served.follower.version()
    answer = version.answer
    monkeypatch.setattr(version, "answer", lambda rows: time.sleep(0.2) or answer(rows))
    before = metric(served, "tpuflow_batch_rows_count")
    with ThreadPoolExecutor(16) as pool:
        for together, expected in zip(pool.map(served.predictions, requested), singly, strict=True):
            assert_same(together, expected)
    assert metric(served, "tpuflow_batch_rows_count") - before < 12


def test_a_row_that_lacks_a_field_has_its_error_beside_whole_ones(served):
    lacking = {name: it for name, it in NEW[1].items() if name != "city"}
    misspelt = {name.replace("age", "agee"): it for name, it in NEW[1].items()}
    ageless = {name: it for name, it in NEW[1].items() if name != "age"}
    rows = [NEW[1], lacking, misspelt, ageless, {"height": 1}, {}]
    errors = [it["error"] for it in served.predictions(rows)]
    assert "no 'city'" in errors[1] and "'agee'" in errors[2] and errors[0] is errors[3] is None
    assert errors[4] and errors[5]


def test_unusual_values_are_counted(served):
    before = metric(served, "tpuflow_unusual_values_total")
    served.predictions([*NEW, NEW[0] | {"city": None, "monthly income": 5000}])
    assert metric(served, "tpuflow_unusual_values_total") == before
    served.predictions([NEW[0] | {"city": "Paris"}, NEW[0] | {"monthly income": 120_000}])
    assert metric(served, "tpuflow_unusual_values_total") == before + 2


def test_a_fault_in_the_model_fails_only_its_request(served, monkeypatch):
    answer = (version := served.follower.version()).answer

    def failing(rows):
        time.sleep(0.1)
        assert NEW[3]["code"] not in rows["id"].to_pylist(), "a secret"
        return answer(rows)

    monkeypatch.setattr(version, "answer", failing)
    with ThreadPoolExecutor(7) as pool:
        replies = list(pool.map(served.v1, ([row] for row in NEW)))
    assert [it.status_code for it in replies] == [200] * 3 + [500] + [200] * 3
    assert "secret" not in replies[3].text


def tensor(**changes):
    return {"inputs": [{"name": "age", "shape": [1], "datatype": "FP32", "data": [1]} | changes]}


V1, V2 = "/v1/models/it:predict", "/v2/models/it/infer"
REFUSALS = [
    (V1, b"", 400, "not JSON"),
    (V1, b"\xff\xfe\xfd", 400, "not JSON"),
    (V1, b"[" * 100_000, 400, "nested too deeply"),
    (V1, b'{"instances": [' + b'{"a":' * 900 + b"1" + b"}" * 900 + b"]}", 400, ""),
    (V1, b" " * (app.MAX_BODY_BYTES + 1), 413, "32 MiB"),
    (V1, [NEW[0]], 400, "`instances`"),
    (V1, {"instances": NEW[0]}, 400, "list of rows"),
    (V1, {"instances": []}, 400, "no row"),
    (V1, {"instances": [{}] * 10_001}, 413, "10,000 at most"),
    (V1, {"instances": [{str(n): 1} for n in range(5000)]}, 413, "fewer rows"),
    (V1, {"instances": NEW, "parameters": {"top_k": 3}}, 400, "'top_k'"),
    (V1, {"instances": [[41, 1200, "Köln"]]}, 400, "age, monthly_income"),
    (V1, {"instances": [{"height": 3}]}, 400, "no column"),
    (V1, {"instances": [{"agee": 3, "city": "Köln"}]}, 400, "'agee'"),
    (V1, {"instances": [NEW[0] | {"age": "old"}]}, 400, "its age is 'old'"),
    (V1, {"instances": [NEW[0] | {"city": {"b64": "/w=="}}]}, 400, "Row 1"),
    (V1, {"instances": [NEW[0] | {"city": ["Köln"]}]}, 400, "a list for 'city'"),
    ("/v1/models/other:predict", {"instances": NEW}, 404, "This server has 'it'"),
    ("/v1/models/it:explain", {"instances": NEW}, 405, ":predict"),
    ("/v2/models/it/versions/old/infer", tensor(), 404, "'old' is not served"),
    (V2, {"instances": NEW}, 400, "`inputs`"),
    (V2, tensor(shape=[2]), 400, "has 1 values"),
    (V2, tensor(shape=[10**12]), 413, "at most"),
    (V2, tensor(shape=[-1]), 400, "`shape`"),
    (V2, tensor(datatype=["FP32"]), 400, "`datatype`"),
    (V2, tensor(data=["1"]), 400, "no FP32"),
    (V2, tensor(parameters={"binary_data_size": 4}), 400, "binary_data_size"),
    (V2, tensor() | {"outputs": [{"name": "scor"}]}, 400, "no output 'scor'"),
    (V2, {"inputs": tensor()["inputs"] * 2}, 400, "Two inputs"),
]


def test_bad_requests_are_refused_with_their_cause(served):
    for path, body, status, cause in REFUSALS:
        reply = requests.post(served.url + path, body if type(body) is bytes else json.dumps(body))
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text
        assert reply.headers["Model-Version"] == served.follower.name
    chunks = (b" " * 2**20 for _ in range(33))
    assert requests.post(served.url + V1, chunks).status_code == 413
    packed = gzip.compress(b"{}"), None
    assert (
        requests.post(served.url + V1, *packed, headers={"Content-Encoding": "gzip"}).status_code
        == 415
    )
    cut = {"name": "city", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": 5}}
    head = json.dumps({"inputs": [cut]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    reply = requests.post(served.url + V2, head + struct.pack("<I", 9) + b"x", headers=headers)
    assert reply.status_code == 400 and "cut short" in reply.text
    assert served.predictions(NEW[:1])


def test_a_full_server_and_a_slow_client_are_told_so(served, monkeypatch):
    monkeypatch.setattr(app, "MAX_REQUESTS", 1)
    monkeypatch.setattr(app, "BODY_SECONDS", 2)
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2]))) as slow:
        slow.sendall(f"POST {V1} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{".encode())
        eventually(lambda: served.v1(NEW).status_code == 429, 2)
        assert b" 408 " in slow.recv(100)
    assert served.predictions(NEW)


def test_metadata_describes_a_request_that_works(served):
    described = requests.get(f"{served.url}/v2/models/it").json()
    cells = {"age": 30, "monthly_income": 900.5, "city": "Köln", "joined": "2024-01-01"}
    reply = served.v2(
        *(it | {"shape": [1], "data": [cells.pop(it["name"])]} for it in described["inputs"])
    )
    assert not cells and reply.status_code == 200
    for said, got in zip(described["outputs"], reply.json()["outputs"], strict=True):
        assert said == {name: got[name] for name in said} | {"shape": [-1, *got["shape"][1:]]}


def test_it_follows_the_champion_and_drops_no_request(table, tmp_path, capfd):
    shutil.copytree(table[0].parent / "storage", storage := tmp_path / "storage")
    settings = load_settings(
        table[0], [f"storage={storage}", "train.seed=1", "promote.mode=manual"]
    )
    other = Path(whole_run(settings, run_id="other").model)
    expected = {other.name: tpuflow.load_model(other).predict(NEW[:1])}
    with in_thread(other.parent, "predict.columns=city") as server, ThreadPoolExecutor(4) as pool:
        expected[first := server.follower.name], stop = table[1][:1], threading.Event()
        old = weakref.ref(server.follower.version()._predictor.answerer._network)

        def ask():
            seen = []
            while not stop.wait(0.05) or seen[-1:] != [other.name]:
                [found] = (reply := server.v1(NEW[:1]).json())["predictions"]
                assert found.pop("city") == NEW[0]["city"]
                assert_same([found], expected[reply["model_version"]])
                seen.append(reply["model_version"])
            return list(dict.fromkeys(seen))

        clients = [pool.submit(ask) for _ in range(4)]
        promote_version(settings, other.name)
        (other / "arrays").rename(hidden := tmp_path / "hidden")
        server.follower.follow()
        assert server.follower.name == first and metric(server, "tpuflow_load_failures_total") == 1
        assert f"so {first} stays" in capfd.readouterr().err
        hidden.rename(other / "arrays")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tpuflow.serving.champion.RETRY_SECONDS", 0)
            server.follower.follow()
        stop.set()
        assert [it.result(60) for it in clients] == [[first, other.name]] * 4
        gc.collect()
        assert old() is None
        retire(settings)
        server.follower.follow()
        assert server.v1(NEW).status_code == 503
        assert requests.get(f"{server.url}/v2/health/ready").status_code == 503
        assert requests.get(f"{server.url}/v2/health/live").ok
        roll_back(settings)
        server.follower.follow()
        assert server.v1(NEW).json()["model_version"] == other.name


def test_the_command_keeps_vertexs_contract_on_loopback(table, served, tmp_path):
    version = served.follower.name
    shutil.copytree(table[0].parent / "storage/models/colours" / version, tmp_path / "artifacts")
    route = "/v1/endpoints/1/deployedModels/2"
    environment = {"AIP_STORAGE_URI": str(tmp_path / "artifacts"), "AIP_HTTP_PORT": "0"}
    environment |= {"AIP_HEALTH_ROUTE": route, "AIP_PREDICT_ROUTE": f"{route}:predict"}
    with as_command(tmp_path, **environment) as (server, process):
        [listener] = psutil.Process(process.pid).net_connections()
        assert listener.laddr.ip == "127.0.0.1" and listener.laddr.port != 8080
        assert requests.get(server.url + route).ok
        with ThreadPoolExecutor(1) as pool:
            body = {"instances": NEW * 1400, "parameters": {}}
            asked = pool.submit(requests.post, f"{server.url}{route}:predict", json=body)
            eventually(lambda: metric(server, "tpuflow_batch_rows_count"))
            process.send_signal(signal.SIGTERM)
            reply = asked.result().json()
        assert reply.keys() == {"predictions", "metadata"} and len(reply["predictions"]) == 9800
        assert reply["metadata"]["model_version"] == version
        assert_same(reply["predictions"][-7:], table[1])
        assert process.wait(30) == 0
