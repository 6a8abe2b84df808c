#!/usr/bin/env bash
# Install SGLang, start it split into prefill and decode, scan it, and stop it.
#   scan.sh affected|fixed [FLAG...]    the flags go to `canary scan`, and so does the exit code
set -euo pipefail
release=${1:-}
case $release in
    affected | fixed) shift ;;
    *) echo "usage: $0 affected|fixed [FLAG...]" >&2; exit 2 ;;
esac
kit=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$kit/../.." && pwd)
dir=${ENGINES:-$root/.engines}/$release

if ! command -v canary >/dev/null; then
    make -s -C "$root" install
    PATH=$root/.venv/bin:$PATH
fi
[ -e "$dir/model/model.safetensors" ] || "$kit/setup.sh" "$dir" "$release"
exec "$kit/up.sh" "$dir" canary scan "http://127.0.0.1:${PORT:-30000}" "$@"
