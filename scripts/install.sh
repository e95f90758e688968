#!/usr/bin/env bash
# Install the project with the extras in $1 into .venv, under the Python of .python-version, whatever python3 is.
set -euo pipefail
cd "$(dirname "$0")/.."
python="python$(cat .python-version)"
[ -x ".venv/bin/$python" ] || "$python" -m venv --clear .venv
[ -x .venv/bin/uv ] || .venv/bin/pip install --quiet uv  # several times faster than pip on this many packages
.venv/bin/uv pip install --quiet --python .venv/bin/python --editable ".[$1]"
