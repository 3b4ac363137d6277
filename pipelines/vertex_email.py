"""The task that has Vertex AI send its e-mail about a run's end.

Google's package of components cannot be installed beside the Vertex SDK that tpuflow needs, so
this declares the same task. Vertex knows it by its image and arguments.
"""

from kfp import dsl

IMAGE = "gcr.io/ml-pipeline/google-cloud-pipeline-components:2.22.0"
_MODULE = "google_cloud_pipeline_components.container.v1.vertex_notification_email.executor"


@dsl.container_component
def vertex_pipelines_notification_email(  # type: ignore[no-untyped-def]
    recipients: list[str], pipeline_task_final_status: dsl.PipelineTaskFinalStatus
):
    """Has Vertex AI tell the recipients how the run has ended."""
    arguments = ["--type", "VertexNotificationEmail", "--payload", ""]
    return dsl.ContainerSpec(IMAGE, ["python3", "-u", "-m", _MODULE], arguments)
