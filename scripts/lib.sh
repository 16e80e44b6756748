# What the scripts share: installing what is missing. Sourced, not run.

# Reads the lists of packages, once in a run.
update_lists() {
  [[ ${LISTS_UPDATED-} ]] || $1 apt-get update -qq
  export LISTS_UPDATED=1
}

install() {
  if ! command -v apt-get >/dev/null; then
    echo "error: please install $1, and run this again" >&2
    exit 1
  fi
  local sudo=
  [[ $EUID == 0 ]] || sudo=sudo
  echo "Installing $1." >&2
  update_lists "$sudo"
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

# Programs that are unpacked for this checkout alone are linked into $tools/bin.
tools=$(realpath -m "${CARGO_TARGET_DIR:-target}/tools")
PATH=$tools/bin:$PATH

# need_tool SOURCE PACKAGE[,PACKAGE] PROGRAM...
# SOURCE is conda, or debian with one package. If one program is missing all are unpacked, so that their versions match.
need_tool() {
  local source=$1 package=$2 program missing=
  shift 2
  for program; do
    command -v "$program" >/dev/null || missing=$program
  done
  [[ $missing ]] || return 0

  local dir=$tools/$1
  echo "Unpacking $package into $dir." >&2
  rm -rf "$dir"
  mkdir -p "$tools/bin"
  "unpack_$source" "$package" "$dir" "$missing" >&2
  for program; do
    if [[ ! -x $dir/bin/$program ]]; then
      echo "error: $package has no $program; please install it, and run this again" >&2
      exit 1
    fi
    ln -sfn "../$1/bin/$program" "$tools/bin/$program"
  done
  hash -r
}

unpack_conda() {
  if ! command -v micromamba >/dev/null; then
    echo "error: $3 is missing; please install it, or micromamba to get it from conda-forge, and run this again"
    exit 1
  fi
  micromamba create --quiet --yes --prefix "$2" --override-channels --channel conda-forge ${1//,/ }
}

# Installing a server's package would start the server. Later releases of Debian give some programs a package of their own.
unpack_debian() {
  if ! command -v apt-get >/dev/null; then
    echo "error: please install $3, and run this again"
    exit 1
  fi
  local package=$1 sudo=
  [[ $EUID == 0 ]] || sudo=sudo
  update_lists "$sudo"
  [[ -z $(apt-cache madison "$3") ]] || package=$3
  mkdir -p "$2"
  (cd "$2" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb . && rm ./*.deb && ln -s usr/bin bin)
}

# need_venv NAME PIP_ARGUMENT...: a Python environment in $tools/NAME.
need_venv() {
  need python3 python3
  python3 -c 'import ensurepip' 2>/dev/null || install python3-venv
  [[ -x $tools/$1/bin/pip ]] || python3 -m venv "$tools/$1"
  "$tools/$1/bin/pip" install --quiet --no-compile --disable-pip-version-check "${@:2}"
}

# Sets WORKER_PYTHON to a Python that has the examples' libraries, and any packages that are named.
need_python() {
  need_venv python -r examples/python-node/requirements.txt "$@"
  export WORKER_PYTHON=$tools/python/bin/python
}

# llama-server, and in LLAMA_MODEL a small model for it.
need_llama() {
  need_tool conda 'llama.cpp=*=cpu*' llama-server
  need_venv openai -r e2e/openai/requirements.txt gguf==0.19.0 huggingface_hub==2.8.0
  export LLAMA_MODEL=$tools/openai/SmolLM2-135M-Instruct.gguf
  [[ -e $LLAMA_MODEL ]] || HF_HOME=$tools/openai/downloads "$tools/openai/bin/python" e2e/openai/convert.py "$LLAMA_MODEL"
}
