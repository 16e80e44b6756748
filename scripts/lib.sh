# What the scripts share: installing what is missing. Sourced, not run.

install() {
  if ! command -v apt-get >/dev/null; then
    echo "error: please install $1, and run this again" >&2
    exit 1
  fi
  local sudo=
  [[ $EUID == 0 ]] || sudo=sudo
  echo "Installing $1." >&2
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1" >&2
}

# need PROGRAM PACKAGE
need() {
  command -v "$1" >/dev/null || install "$2"
}

# Debian keeps the server's programs off the PATH.
need_postgres() {
  compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || need initdb postgresql
}
