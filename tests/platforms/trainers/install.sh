#!/usr/bin/env bash
# Usage: install.sh VENV CORE_VENV
# Builds an environment in which Megatron-Core, Megatron-Bridge and DeepSpeed run on a CPU. It borrows torch and
# transformers from the core environment, which must not have these: transformers would import DeepSpeed in every test.
set -euo pipefail
venv=${1:?usage: install.sh VENV CORE_VENV}
core=${2:?usage: install.sh VENV CORE_VENV}
here=$(cd "$(dirname "$0")" && pwd)

site_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$core/bin/python" -m venv --without-pip "$venv"
site=$(site_of "$venv")
echo "import site; site.addsitedir('$(site_of "$core")')" >"$site/core.pth"

add() { "$core/bin/uv" pip install --quiet --python "$venv" --no-deps "$@"; }
add --requirement "$here/requirements.txt"
# These ask for Python 3.12. All that the tests use of them is plain Python that also runs on 3.11.
add --python-version 3.12 --target "$site" megatron-core==0.21.0 megatron-bridge==0.8.0
