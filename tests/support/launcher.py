"""Runs a compiled pipeline with each step given its inputs as KFP's real launcher gives them.

`kfp.local` alone is kinder. The `kubeflow` tier compares `as_launched` with a real cluster.
"""

import itertools
import json
import re
import sys
from pathlib import Path

_numbers = itertools.count(1)


def expanded(text):
    """As Kubernetes expands a container's arguments."""
    return re.sub(r"\$\$|\$\(HOME\)", lambda found: "$" if found[0] == "$$" else "/", text)


def as_launched(given):
    inputs, outputs = given.get("inputs", {}), given["outputs"]
    for name, value in inputs.get("parameterValues", {}).items():
        if isinstance(value, str):
            inputs["parameterValues"][name] = expanded(value)
    for name, port in inputs.get("artifacts", {}).items():
        for artifact in port["artifacts"]:
            # The metadata store knows no booleans, and does not give back the schema's title.
            metadata = artifact.get("metadata", {})
            metadata = {k: int(v) if isinstance(v, bool) else v for k, v in metadata.items()}
            artifact["metadata"] = metadata | {"display_name": name, "store_session_info": "{}"}
            artifact |= {"name": str(next(_numbers)), "type": {"instanceSchema": ""}}
    logs = {
        "type": {"schemaTitle": "system.Artifact"},
        "uri": str(Path(outputs["outputFile"]).with_name("executor-logs")),
    }
    outputs.setdefault("artifacts", {})["executor-logs"] = {"artifacts": [logs]}
    return given


def install():
    from kfp.local.subprocess_task_handler import SubprocessTaskHandler

    run = SubprocessTaskHandler.run

    def launch(handler):
        *before, flag, given, other_flag, function = handler.full_command
        assert flag == "--executor_input"
        given = as_launched(json.loads(given))
        arguments = [flag, json.dumps(given), other_flag, function]
        handler.full_command = [*map(expanded, before), *arguments]
        status = run(handler)
        if (file := Path(given["outputs"]["outputFile"])).exists():
            written = json.loads(file.read_text())
            del written["artifacts"]["executor-logs"]  # of which kfp.local knows nothing
            file.write_text(json.dumps(written))
        return status

    SubprocessTaskHandler.run = launch


if __name__ == "__main__":
    from tpuflow.backends import kfp_local

    install()
    kfp_local.main(Path(sys.argv[1]), sys.argv[2])
