"""Sends the rows on standard input with KServe's own client, in each way that it has."""

import asyncio
import base64
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


def tensor(name, values, is_binary):
    if all(isinstance(it, dict) for it in values):
        values = [base64.b64decode(it["b64"]) if is_binary else it["b64"] for it in values]
    is_text = any(isinstance(it, str | bytes) for it in values)
    made = InferInput(name, [len(values)], "BYTES" if is_text else "FP64")
    made.set_data_from_numpy(np.array(values, object if is_text else float), is_binary)
    return made


async def main(url, name, rows):
    v1, v2 = (InferenceRESTClient(RESTConfig(protocol=it)) for it in ("v1", "v2"))
    for client in (v1, v2):
        assert await client.is_server_live(url) and await client.is_model_ready(url, name)
    assert await v2.is_server_ready(url)
    found = {"v1": await v1.infer(url, {"instances": rows}, name)}
    for way, is_binary in (("v2", False), ("v2 binary", True)):
        inputs = [tensor(column, [row[column] for row in rows], is_binary) for column in rows[0]]
        request = InferRequest(name, inputs, "mine", parameters={"binary_data_output": is_binary})
        reply = await v2.infer(url, request, name)
        found[way] = {it.name: it.as_numpy().tolist() for it in reply.outputs}
        found[way] |= {"version": reply.parameters["model_version"], "request": reply.id}
        found[way]["classes"] = json.loads(reply.get_output_by_name("scores").parameters["columns"])
    print(json.dumps(found, default=bytes.decode))


asyncio.run(main(*sys.argv[1:], json.load(sys.stdin)))
