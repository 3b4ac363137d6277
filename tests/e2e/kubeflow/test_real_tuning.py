"""LoRA on a mixture in a bucket, with scored answers."""

import json

import pytest

from support.language import DECODER, write_jsonl
from support.real_kubeflow import results_of
from support.runs import train
from tpuflow.checkpoints.catalogue import best_checkpoint
from tpuflow.checkpoints.hub_export import write_hub_model
from tpuflow.core import storage

pytestmark = pytest.mark.kubeflow


def test_adapters_learn_answers_on_a_base_that_is_stored_once(new_project, tmp_path):
    def pairs(name, response, numbers):
        rows = [{"prompt": f"{n}?", "response": response} for n in numbers]
        return write_jsonl(tmp_path / "files" / name, rows)

    source = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n}?no yes"} for n in range(200)])
    run, _ = train(source, tmp_path / "s", *DECODER, "train.steps=40", "train.learning_rate=0.01")
    model, tokenizer = best_checkpoint(run).model(run), run.layout.tokenizer("bytes")
    write_hub_model(model, tokenizer, str(tmp_path / "files/base"), "float32")
    for name, first in {"a.jsonl": 0, "b.jsonl": 200, "held.jsonl": 400}.items():
        pairs(name, "yes", range(first, first + 100))
    place = f"{(project := new_project()).settings.storage}-files"
    storage.copy_folder(str(tmp_path / "files"), place)
    mixture = [
        {"source": f"{place}/{name}.jsonl", "weight": w}
        for name, w in zip("ab", (3, 1), strict=True)
    ]
    data = {"mixture": mixture, "splits": {"test": f"{place}/held.jsonl"}, "length": 32}
    project = project.changed(
        f"data={json.dumps(data)}",
        f"model={json.dumps({'init_from': f'{place}/base', 'lora': {'rank': 4, 'base': 'int8'}})}",
        "train={epochs: 20, batch_size: 8, learning_rate: 0.01, schedule: wsd}",
        "predict={max_new_tokens: 8}",
        "promote.metric=exact_match",
    )
    project.run("tuned")
    summary = project.summary("tuned")
    assert summary["promoted"] and summary["rows"]["test"] == 100
    assert (summary["baseline"]["exact_match"], summary["metrics"]["exact_match"]) == (0, 1)
    assert len(storage.children(f"{project.settings.storage}/bases")) == 1

    storage.write(f"{place}/schema.json", b'{"enum": ["ab", "cd"]}')
    asked = {"source": f"{place}/held.jsonl", "json_schema": f"{place}/schema.json", "samples": 2}
    asked |= {"temperature": 5, "max_new_tokens": 8}
    project.changed(f"predict={json.dumps(asked)}").run("held", "predict")
    found = results_of(project.summary("held")["predictions"])
    assert len(found) == 100 and {json.loads(text) for text, _ in found.values()} <= {"ab", "cd"}
