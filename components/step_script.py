"""The shell script that starts a step's Python, in place of the one that KFP writes.

It is part of the YAML, so it can refuse an image that holds an older tpuflow or none, and it
outlives a Python that is killed.
"""

import shlex

import tpuflow
from tpuflow.config.targets import IMAGE_VARIABLE, TARGET_VARIABLE
from tpuflow.core.errors import InputError, Interrupted
from tpuflow.core.failure import Explanation
from tpuflow.core.version import OTHER_VERSION, VERSION_VARIABLE
from tpuflow.launch.kubernetes import TERMINATION_LOG

# Kubeflow's stock settings retry no step that has failed, so there the script does it. Elsewhere
# Python takes the shell's place, because it must hear the SIGTERM that says a run is cancelled.
# The variables are not the container's `env`, which kfp cannot load from a component's YAML.
_SCRIPT = """\
export _KFP_RUNTIME=true {variables}
record={record}; [ -w $record ] || record=/dev/null
fail() {{ printf '%s\\n' "$2" | tee $record >&2; exit "$1"; }}
held=$(python3 -c 'import tpuflow; print(tpuflow.__version__)') || held='(none)'
[ "$held" = {version} ] || fail {refused} {other_version}
program_path=$(mktemp -d)
printf '%s' "$0" > "$program_path/ephemeral_component.py"
set -- python3 -m kfp.dsl.executor_main \\
    --component_module_path "$program_path/ephemeral_component.py" "$@"
[ -n "$KFP_POD_NAME" ] || exec "$@"
trap 'exit 143' TERM
for pause in 0 2 15 60; do
    [ $pause = 0 ] || echo "The step was interrupted (status $status). It starts again." >&2
    sleep $pause; : > $record
    "$@" && exit || status=$?
    [ $status -gt 128 ] || [ $status = {interrupted} ] || exit $status
done
[ $status = {interrupted} ] || fail $status {killed}
exit $status
"""
_KILLED = (
    "Its process was killed or crashed four times, at last with status $status. 137 often means "
    "that memory ran out: give the step a larger node, or less to hold at once."
)


def script(name: str, image: str, target: str) -> str:
    version = tpuflow.__version__
    variables = {IMAGE_VARIABLE: image, TARGET_VARIABLE: target, VERSION_VARIABLE: version}

    def explained(cause: str, variable: str) -> str:
        """One word for the shell, in which nothing but the variable is expanded."""
        text = Explanation(name, cause, may_pass=False).text()
        return f'"{variable}"'.join(map(shlex.quote, text.split(variable)))

    return _SCRIPT.format(
        variables=" ".join(f"{key}={shlex.quote(value)}" for key, value in variables.items()),
        record=TERMINATION_LOG,
        version=shlex.quote(version),
        refused=InputError.exit_status,
        interrupted=Interrupted.exit_status,
        other_version=explained(OTHER_VERSION.format(held="$held", needed=version), "$held"),
        killed=explained(_KILLED, "$status"),
    )
