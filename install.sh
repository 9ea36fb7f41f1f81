#!/bin/sh
# Install git agentsync for this user, in an environment of its own. Safe to run again, and to upgrade with.
#   ./install.sh          install
#   ./install.sh --demo   install, then play two machines in a temporary folder
#   ./install.sh --test   set up .venv in this checkout and run the tests; installs nothing for the user
set -eu
cd "$(dirname "$0")"

fail() {
    printf 'install.sh: error: %s\ninstall.sh: hint: %s\n' "$1" "$2" >&2
    exit "${3:-1}"
}

# identify_python PROGRAM: print the version and prefix of the base interpreter, or nothing if PROGRAM does not run.
identify_python() {
    "$1" -c 'import os, sys; print(sys.version, os.path.realpath(sys.base_prefix))' 2>/dev/null || :
}

# make_environment DIRECTORY: create a virtual environment, and replace one that another interpreter created.
make_environment() {
    python=
    for candidate in "${PYTHON:-python3}" "${PYTHON:-python3.15}" "${PYTHON:-python}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; then
            python=$candidate
            break
        fi
    done
    [ -n "$python" ] || fail "${PYTHON:-python3} is not Python 3.15 or later" \
        "run \`uv tool install --python 3.15 .\`, or name an interpreter: PYTHON=/path/to/python3.15 ./install.sh"
    "$python" -c 'import compression.zstd, sqlite3' 2>/dev/null ||
        fail "$python was built without the module compression.zstd or sqlite3" \
            "rebuild it with the headers of zstd and SQLite installed, or run \`uv tool install --python 3.15 .\`"
    if [ "$(identify_python "$1/bin/python")" = "$(identify_python "$python")" ]; then
        ! "$1/bin/python" -m pip --version >/dev/null 2>&1 || return 0
    fi
    # Checked first, because `venv --clear` deletes a working installation before it fails.
    "$python" -c 'import ensurepip, venv' 2>/dev/null && "$python" -m venv --clear "$1" ||
        fail "$python cannot create a virtual environment in $1" "on Debian and Ubuntu, install the package python3.15-venv"
}

command -v git >/dev/null || fail "git was not found" "install git 2.39 or later"
case ${1-} in
--test)
    shift
    make_environment .venv
    .venv/bin/python -m pip install --quiet --editable '.[test]'
    exec .venv/bin/python -m pytest --numprocesses auto "$@"
    ;;
--demo | "") ;;
*) fail "unknown option $1" "use --demo, --test or none" 2 ;;
esac

environment=${XDG_DATA_HOME:-$HOME/.local/share}/git-agentsync
commands=${XDG_BIN_HOME:-$HOME/.local/bin}
make_environment "$environment"
echo "Installing into $environment"
"$environment/bin/python" -m pip install --quiet --disable-pip-version-check .
mkdir -p "$commands"
ln -sf "$environment/bin/git-agentsync" "$commands/git-agentsync"
"$commands/git-agentsync" shell-setup >/dev/null
echo "Installed $commands/git-agentsync, its manual page and shell completion."

if [ "${1-}" = --demo ]; then
    echo
    "$commands/git-agentsync" demo
    echo
fi
case :$PATH: in
*:"$commands":*) ;;
*) echo "Add $commands to your PATH: export PATH=\"$commands:\$PATH\"" ;;
esac
echo "Next, in a project: git agentsync init"
