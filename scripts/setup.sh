#!/usr/bin/env bash
# Build .venv with the pinned packages. PYTHON=/path/to/python3.12 picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

is_312() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; }

find_python() {
  local candidate
  for candidate in "${PYTHON:-}" python3.12 python3 python \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python \
    "$HOME"/.local/share/uv/python/cpython-3.12*/bin/python \
    "$HOME"/.local/share/mise/installs/python/3.12*/bin/python \
    "$HOME"/.asdf/installs/python/3.12*/bin/python \
    "$HOME"/{miniconda3,miniforge3,anaconda3}{,/envs/*}/bin/python3.12 \
    /{usr,usr/local,opt/*,opt/*/*}/bin/python3.12; do
    if [ -n "$candidate" ] && is_312 "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  echo "megalign needs Python 3.12. Install it, or say where it is: make setup PYTHON=/path/to/python3.12" >&2
  return 1
}

if ! { is_312 .venv/bin/python && [ -x .venv/bin/pip ]; }; then
  python=$(find_python)
  "$python" -m venv --clear .venv
fi

# uv takes a fraction of pip's time, but does not read pip's configuration; pip is the fallback.
.venv/bin/python -m pip install --quiet --constraint constraints.txt uv
install() {
  .venv/bin/uv pip install --quiet --python .venv/bin/python --constraint constraints.txt "$@" ||
    .venv/bin/python -m pip install --quiet --constraint constraints.txt "$@"
}

echo "Installing into .venv: about 3 GB to download, and a few minutes."
install --editable '.[dev,serve,vision]'
# Bridge's declared requirements cannot be resolved. pyproject.toml lists those that its import needs.
install --no-deps megatron-bridge
# tests/cuda runs Transformer Engine's Python over a stand-in. It stays off the import path, where Megatron would find it.
install --no-deps --target .venv/transformer_engine transformer-engine==2.13.0
# One of its dependencies needs a C compiler and Python's headers. Without it, only its own tests are skipped.
install reasoning-gym || echo "reasoning-gym could not be installed, so its tasks are not available." >&2
# Without bytecode, every rank would compile Megatron as it starts. Some packages ship files that do not compile.
.venv/bin/python -m compileall -qq -j 0 .venv/lib >/dev/null 2>&1 || true
