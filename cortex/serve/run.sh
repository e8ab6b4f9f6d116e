#!/bin/sh
# A container's start-up script: serves the API spec at $1, or else at $CORTEX_API_SPEC.
# Other arguments go to `cortex serve`. The server replaces this shell, so it gets the signals.
set -eu

export CORTEX_HOST="${CORTEX_HOST:-*}"
export PYTHONUNBUFFERED=1

# SageMaker starts a container with the argument `serve`, and unpacks its model in /opt/ml/model.
# An image's own spec is served instead, unless SM_MODEL_DIR names a folder with something in it.
# The health check sees neither this script's arguments nor its variables, so a file has the port.
port_file=${TMPDIR:-/tmp}/cortex-sagemaker-port
[ ! -f "$port_file" ] || rm -f -- "$port_file" || true
if [ "${1:-}" = serve ]; then
    shift
    port=${SAGEMAKER_BIND_TO_PORT:-8080}
    echo "$port" >"$port_file" || true
    set -- --port "$port" "$@"
    model=${SM_MODEL_DIR:-/opt/ml/model}
    files=$([ ! -d "$model" ] || ls -A -- "$model")
    if [ -z "${CORTEX_API_SPEC:-}" ] || { [ -n "$files" ] && [ -n "${SM_MODEL_DIR:-}" ]; }; then
        set -- "$@" "$model"
    elif [ -n "$files" ]; then
        echo "serving the image's project; to serve $model instead, set SM_MODEL_DIR to it" >&2
    fi
fi

# The command installed with this script (in PREFIX/lib/python3.X/site-packages/cortex/serve),
# else that of a checkout's environment, else the one on PATH.
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd -P)
for cortex in "$here/../../../../../bin/cortex" "$here/../../.venv/bin/cortex" "$(command -v cortex || true)"; do
    if [ -f "$cortex" ] && [ -x "$cortex" ]; then
        exec "$cortex" serve "$@"
    fi
done

echo "error: the cortex command was not found; install cortex-serve, or add it to PATH" >&2
exit 1
