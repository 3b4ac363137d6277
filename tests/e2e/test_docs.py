"""The manual's settings, commands and links, as they stand in it."""

import json
import os
import re
import shlex
import subprocess

import jsonschema
import pytest
import requests

from support import surface
from support.command import COMMAND, ROOT, sets
from support.data import customers, write_csv, write_photos
from support.kfp_server import KfpServer
from support.language import sums, write_jsonl
from support.vertex_server import VertexServer
from tpuflow.cli.main import main
from tpuflow.config import reference, yaml_text
from tpuflow.config.settings_file import settings_from

PAGES = [
    *sorted(ROOT.glob("*.md"))[::-1],
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "benchmarks/README.md",
]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in found if kind == language]


def commands_in(page, language="sh"):
    lines = "".join(blocks(page, language)).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("tpuflow ")]


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text().endswith(reference.tables()), "Run .ci/reference"


def test_the_schema_takes_the_examples_and_refuses_mistakes(capsys):
    with pytest.raises(SystemExit):
        main(["schema"])
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    texts = [text for page in PAGES for text in blocks(page, "yaml")]
    texts += [path.read_text() for path in ROOT.glob("examples/**/*.yaml")]
    texts += ["train: {mesh: auto, accumulation: auto, steps: 1e5}", "prices: {v5e: 0.9}"]
    for text in texts:
        document = {"name": "x"} | yaml_text.parse(text, "the page")
        settings_from({key: value for key, value in document.items() if key != "extends"}, ())
        validator.validate(yaml_text.typed(document))
    for wrong in {"stpes": 5}, {"steps": 0}, {"remat": "some"}, {"mesh": {"dat": 2}}:
        assert not validator.is_valid({"name": "x", "train": wrong})


def test_every_command_is_described_and_every_flag_that_is_named_exists():
    known = dict(surface.commands())
    manual = " ".join(page.read_text() for page in PAGES)
    assert all(name.split()[-1] in manual for name in known)
    for words in (w for page in PAGES for kind in ("sh", "") for w in commands_in(page, kind)):
        name = next(n for n in (" ".join(words[:3]), " ".join(words[:2])) if n in known)
        flags = {flag for parameter in known[name].params for flag in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= flags, words


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = {re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings}
            assert anchor in anchors, (page, path, anchor)


SMALL = ["train.steps=10", "promote.threshold="]
IN_A_BUCKET = ["storage=gs://bucket/s", "data.source=gs://bucket/a", "predict.source=gs://bucket/b"]
# By the settings file that a command names: what makes it quick.
CHANGES = {
    "photos.yaml": SMALL,
    "churn.yaml": [*SMALL, "data.id=code", "data.ignore=", "sweep.space={train.seed: [1]}"],
    "support.yaml": [*SMALL, "model={name: decoder}", "data.length=32", "predict.max_new_tokens=4"],
    "my-project/settings.yaml": SMALL,
}


@pytest.mark.full
@pytest.mark.long
def test_the_commands_run(tmp_path, gs):
    """All but `image`, which has a test of its own. The platforms are stand-ins."""
    rows = [row | {"churned": row.pop("plan")} for row in customers(300)]
    write_csv(tmp_path / "customers/a.csv", rows)
    write_csv(tmp_path / "incoming/a.csv", rows[:5])
    write_jsonl(tmp_path / "chats.jsonl", sums(99))
    write_jsonl(tmp_path / "prompts.jsonl", sums(3))
    write_photos(tmp_path / "photos", 90)
    write_photos(tmp_path / "new-photos", 3, seed=1)
    for text in (text for page in reversed(PAGES) for text in blocks(page, "yaml")):
        if named := re.match(r"name: (\w+)\n", text):
            (tmp_path / f"{named[1]}.yaml").write_text(text)
    commands = dict.fromkeys(tuple(words) for page in PAGES for words in commands_in(page))
    environment = os.environ | {"HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "none")}
    with KfpServer() as kubeflow, VertexServer() as vertex:
        for _, verb, *rest in commands:
            if verb == "image":
                continue
            changes = [change for word in rest for change in CHANGES.get(word, ())]
            server = vertex if "vertex" in rest else kubeflow
            if verb in ("submit", "schedule", "doctor"):
                changes += [*IN_A_BUCKET, "image=flow:1", *server.settings]
            if verb == "serve":
                rest, changes = [*rest, "--port=0"], []
            line = shlex.join([*COMMAND, verb, *rest, *sets(*changes)]).replace("'>'", ">")
            with subprocess.Popen(
                f"exec {line}",
                shell=True,
                cwd=tmp_path,
                env=environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            ) as running:
                said = ""
                for text in running.stderr:
                    said += text
                    if text.startswith("Started"):
                        server.finish("SUCCEEDED")
                    if text.startswith("Listening on"):
                        assert requests.get(text.split()[-1]).json()["ready"]
                        running.terminate()
            assert running.returncode == 0, f"{line}\n{said}"
    assert json.loads((tmp_path / "settings.schema.json").read_text())["title"]
    assert (tmp_path / "exported/model.safetensors").exists()
