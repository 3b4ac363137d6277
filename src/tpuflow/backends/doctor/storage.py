"""Whether storage takes a file. Only this machine's account can be tried, and not the steps'."""

import os

from tpuflow.backends.doctor.findings import Finding
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.preflight.checks import check_writable

# For each kind of bucket: the variables and the files that show that this machine has an account.
_SIGNS = {
    "gs": (
        ("GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST", "CLOUD_SHELL"),
        ("~/.config/gcloud/application_default_credentials.json",),
    ),
    "s3": (
        ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("~/.aws/credentials", "~/.aws/config"),
    ),
}


def check_storage(settings: Settings, target: str) -> Finding:
    place, scheme = settings.storage, storage.scheme(settings.storage)
    if target and not scheme:
        return Finding("not checked", f"{place} is a folder, which only the steps can try.")
    if scheme and not _has_account(scheme):
        return Finding("not checked", f"This machine shows no credentials for {scheme}://.")
    try:
        check_writable(settings)
    except InputError as error:
        cause = getattr(error.__cause__, "strerror", None) or error
        # With secrets of their own, steps may be talking to another S3 server altogether.
        is_missing = isinstance(error.__cause__, FileNotFoundError) and not (
            scheme == "s3" and settings.kubeflow.secrets
        )
        if is_missing:
            return Finding("failed", f"The bucket of {place} does not exist.", "Create it first.")
        detail = f"This account cannot write to {place}: {cause!s:.300}."
        if not target:
            return Finding("failed", detail, "Name a place that it may write to.")
        return Finding("warning", detail, "Make sure that the steps' own account can.")
    return Finding("ok", f"This account can write to {place}.")


def check_retention(settings: Settings) -> Finding:
    """Training replaces its checkpoints all the time, so what a bucket keeps of them adds up."""
    if not _has_account(scheme := storage.scheme(settings.storage)):
        return Finding("not checked", f"This machine shows no credentials for {scheme}://.")
    if not (kept := storage.retention(settings.storage)):
        return Finding("ok", "The bucket does not keep them.")
    detail = (
        f"The bucket has {kept.policy}, so each checkpoint that is replaced is still billed. "
        "A week of 96 GB saved every 30 minutes is 32 TB."
    )
    return Finding("warning", detail, kept.fix)


def _has_account(scheme: str) -> bool:
    """Without one, a client would probe a cloud's metadata address, which is slow off a cloud."""
    variables, files = _SIGNS[scheme]
    return any(map(os.environ.get, variables)) or any(
        os.path.isfile(os.path.expanduser(file)) for file in files
    )
