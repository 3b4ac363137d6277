"""SQL extract, training, and a step that uses the model if it was promoted, in an exit handler.

python pipeline.py SETTINGS                      runs it on this machine
python pipeline.py SETTINGS --target TARGET      writes TARGET.yaml, for kubeflow or vertex

With --yaml DIR it takes tpuflow's parts from the files that `tpuflow compile` has written there.
"""

import argparse
from pathlib import Path

from kfp import compiler, components, dsl, local

import tpuflow

# It makes up its own rows, so that the example needs no database.
QUERY = """
with recursive made(n) as (select 1 union all select n + 1 from made where n < 1000)
select n as customer, n * 37 % 101 as visits, n * 53 % 89 * 1.5 as spend,
       iif(n * 37 % 101 + n * 53 % 89 > 95, 'yes', 'no') as renewed
from made
""".replace("\n", " ")


def extract(database: str, query: str, rows: dsl.Output[dsl.Dataset]) -> None:
    import csv
    import sqlite3

    found = sqlite3.connect(database).execute(query)
    with open(rows.path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(column[0] for column in found.description)
        writer.writerows(found)


def try_out(model: dsl.Input[dsl.Model]) -> str:
    import tpuflow

    customers = [{"visits": 95, "spend": 120}, {"visits": 3, "spend": 10}]
    answers = tpuflow.load_model(model).predict(customers)["prediction"].to_pylist()
    print(said := f"{model.metadata['version']} answers {answers}")
    return said


def make_pipeline(
    config: str, target: str, compiled: Path | None
) -> dsl.base_component.BaseComponent:
    if compiled:
        train = components.load_component_from_file(f"{compiled}/{target}/nested/train.yaml")
        notify = components.load_component_from_file(f"{compiled}/{target}/components/notify.yaml")
    else:
        train = tpuflow.pipelines.load(config, "train", target)
        notify = tpuflow.components.load(target=target, config=config).notify
    image = notify.component_spec.implementation.container.image
    extracting, trying = (
        dsl.component(step, base_image=image, install_kfp_package=False)
        for step in (extract, try_out)
    )

    @dsl.pipeline(name="renewals")
    def pipeline(run_date: str = "", database: str = ":memory:", query: str = QUERY) -> None:
        told = notify(job_id=dsl.PIPELINE_JOB_ID_PLACEHOLDER)
        if compiled:  # a component's file cannot hold its secrets
            tpuflow.components.give_access(told.set_caching_options(False), config, target)
        with dsl.ExitHandler(told):
            rows = extracting(database=database, query=query).set_caching_options(False)
            trained = train(data=rows.output, run_date=run_date)
            with dsl.If(trained.outputs["outcome"] == "promoted"):
                tried = trying(model=trained.outputs["model"])
                tpuflow.components.give_access(tried, config, target)

    return pipeline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings")
    parser.add_argument("--target", choices=["kubeflow", "vertex"])
    parser.add_argument("--yaml", type=Path)
    given = parser.parse_args()
    made = make_pipeline(given.settings, given.target or "vertex", given.yaml)
    if given.target:
        compiler.Compiler().compile(made, f"{given.target}.yaml")
    else:
        local.init(local.SubprocessRunner(use_venv=False))
        made()
