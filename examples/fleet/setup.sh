#!/usr/bin/env bash
# Install one release of the LiteLLM proxy into DIR/litellm-VERSION.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 DIR [VERSION]" >&2; exit 2; }
version=${2:-1.108.22}
case $version in
    1.82.7 | 1.82.8 | 1.107.0) echo "LiteLLM $version is reported as compromised" >&2; exit 2 ;;
esac

[ -x "$1/litellm-$version/bin/litellm" ] && exit
python3 -m venv "$1/litellm-$version"
"$1/litellm-$version/bin/pip" install --quiet --no-compile "litellm[proxy]==$version"
