# What the tests that are scripts share. Sourced, not run.

check() {
  current=$1
  printf '%4ds  %s\n' "$SECONDS" "$1"
}
fail() {
  echo "error: $*" >&2
  exit 1
}
same() { [[ $1 == "$2" ]] || fail "got '$1', and expected '$2'"; }
differ() { [[ $1 != "$2" ]] || fail "both are '$1'"; }
refused() { if "$@"; then fail "this worked: $*"; fi; }
eventually() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "never true: $*"
    sleep 1
  done
}
