#!/usr/bin/env bash
# Install the LiteLLM proxy into DIR/litellm.
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }

[ -x "$1/litellm/bin/litellm" ] && exit
python3 -m venv "$1/litellm"
"$1/litellm/bin/pip" install --quiet --no-compile "litellm[proxy]==1.108.22"
