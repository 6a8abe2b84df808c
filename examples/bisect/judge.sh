#!/usr/bin/env bash
# For `git bisect run`: starts the commit's server, scans it, and tells git what was found.
#   judge.sh 'COMMAND THAT BUILDS AND RUNS THE SERVER' URL [FLAG OF canary scan]...
set -u
serve=$1
shift

usual=(--yes)
[[ " $* " =~ " --wait"[\ =] ]] || usual+=(--wait 10m)
[[ " $* " =~ " --out"[\ =] ]] || usual+=(--out "$(mktemp -d)")
canary scan "${usual[@]}" "$@" &
scan=$!

set -m # a process group for the server, so that its workers end with it
(bash -c "$serve" </dev/null || kill "$scan" 2>/dev/null) &
server=$!
set +m

stop() {
  kill -- "-$server" 2>/dev/null
  # The next commit's scan must not reach this commit's server.
  for _ in {1..100}; do
    kill -0 -- "-$server" 2>/dev/null || return
    sleep 0.1
  done
  kill -KILL -- "-$server" 2>/dev/null
}
trap stop EXIT

wait "$scan"
case $? in
  0) exit 0 ;;               # clean: good
  3 | 4) exit 1 ;;           # leak or suspect: bad
  5 | 130 | 143) exit 125 ;; # inconclusive, or the server failed to build or start: skip
  *) exit 255 ;;             # bad usage or a crash: end the bisection
esac
