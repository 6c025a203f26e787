#!/usr/bin/env bash
# Runs the test suite, installing what it needs. Arguments go to pytest.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$ROOT"
exec "$PYTHON" -m pytest "$@"
