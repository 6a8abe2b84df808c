#!/usr/bin/env bash
# Install real software with a known fault, start it on loopback, scan it, and stop it.
# The flags go to `canary scan`, and its exit code is returned. See README.md for the rest.
set -euo pipefail
usage="usage: $0 litellm-instructions|litellm-shared-cache|llama-lora-cache [FLAG...]"
fault=${1:-}
kit=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$kit/../.." && pwd)
: "${ENGINES:=$root/.engines}" "${PORT:=18100}" "${THREADS:=1}" "${CACHE:=on}" "${THEN:=}"
export KEY_A=sk-test-account-a KEY_B=sk-test-account-b NO_PROXY=127.0.0.1 no_proxy=127.0.0.1
case $fault in
    litellm-instructions) : "${VERSION:=1.83.0}"; route=/v1/responses ;;
    litellm-shared-cache) : "${VERSION:=1.108.22}"; route=/v1 ;;
    llama-lora-cache) route=/v1 ;;
    *) echo "$usage" >&2; exit 2 ;;
esac
shift
export URL=http://127.0.0.1:$PORT$route

if ! command -v canary >/dev/null; then
    make -s -C "$root" install
    PATH=$root/.venv/bin:$PATH
fi
"$kit/../llama/setup.sh" "$ENGINES"
scratch=$(mktemp -d)
pids=()
trap 'kill -KILL "${pids[@]}" 2>/dev/null || true; wait 2>/dev/null; rm -r "$scratch"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

# serve HEALTH_URL COMMAND...
serve() {
    if curl -s -m 5 -o /dev/null "$1"; then echo "$1 is taken; set PORT" >&2; exit 1; fi
    "${@:2}" </dev/null >>"$scratch/log" 2>&1 &
    pids+=($!)
    until curl -fs -m 5 -o /dev/null "$1"; do
        kill -0 $! 2>/dev/null || { tail "$scratch/log" >&2; exit 1; }
        sleep 0.5
    done
}

# llama PORT FLAG...
llama() {
    serve "http://127.0.0.1:$1/health" "$ENGINES/llama/bin/llama-server" -m "$ENGINES/smol.gguf" \
        --alias smol --host 127.0.0.1 --offline -t "$THREADS" -c 2048 -np 2 --port "$@"
}

flags=()
if [ "$fault" = llama-lora-cache ]; then
    "$ENGINES/convert/bin/python" "$kit/adapters.py" "$scratch"
    llama "$PORT" --cache-ram "$([ "$CACHE" = on ] && echo 256 || echo 0)" --api-key "$KEY_A,$KEY_B" \
        --lora "$scratch/a.gguf,$scratch/b.gguf" --lora-init-without-apply
    flags=(--variant '{"lora": [{"id": 0, "scale": 1}]}' --variant '{"lora": [{"id": 1, "scale": 1}]}')
else
    "$kit/../fleet/setup.sh" "$ENGINES" "$VERSION"
    cp "$kit/accounts.py" "$kit/litellm.yaml" "$scratch"
    [ "$CACHE" = on ] || sed -i '/^  cache/d' "$scratch/litellm.yaml"
    # The engine's own cache is off, so that whatever is shared is shared by the proxy.
    llama $((PORT + 1)) --cache-ram 0 --no-cache-prompt
    # LiteLLM needs a master key, and would fetch these lists as it starts. Its garbage collector is
    # off, because its finalizers set context variables, which can crash Python 3.11.
    serve "http://127.0.0.1:$PORT/health/liveliness" env HF_HUB_OFFLINE=1 PYTHON_GC_THRESHOLD=0,0,0 \
        BACKEND="http://127.0.0.1:$((PORT + 1))/v1" LITELLM_MASTER_KEY="sk-$RANDOM$RANDOM$RANDOM" \
        LITELLM_LOCAL_{MODEL_COST_MAP,ANTHROPIC_BETA_HEADERS,AUTOROUTER_PRESETS}=True \
        LITELLM_LOCAL_{POLICY_TEMPLATES,BLOG_POSTS}=True \
        "$ENGINES/litellm-$VERSION/bin/litellm" --config "$scratch/litellm.yaml" \
        --host 127.0.0.1 --port "$PORT" --telemetry False
fi

status=0
canary scan "$URL" --probe caches --key-env KEY_A --key-env KEY_B "${flags[@]}" "$@" || status=$?
bash -c "$THEN"
exit "$status"
