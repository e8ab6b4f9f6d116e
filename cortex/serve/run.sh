#!/bin/sh
# A container's start-up script: serves the API spec at $1, or else at $CORTEX_API_SPEC.
# Other arguments go to `cortex serve`. The server replaces this shell, so it gets the signals.
set -eu

export CORTEX_HOST="${CORTEX_HOST:-*}"
export PYTHONUNBUFFERED=1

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
