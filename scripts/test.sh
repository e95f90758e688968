#!/usr/bin/env bash
# Set up .venv with the test tools and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh test
unset PYTHONDONTWRITEBYTECODE  # uv compiles nothing, and the tests start many processes
# Two processes fill two cores; tests of threading set their own count.
OMP_NUM_THREADS=1 PATH="$PWD/.venv/bin:$PATH" exec pytest -q -n 2 --dist loadfile "$@"
