# shellcheck shell=sh
# Shared by the hooks, which git agentsync copies to .git/agentsync/hooks and sources with $state naming .git/agentsync.
# Their job is to leave without starting Python whenever there is nothing to do. docs/architecture.md lists the files
# that they read.
: "${state:?}"

# Keep only the absolute entries of PATH, so that no program is looked for in the project.
# shellcheck disable=SC2123
entries=$PATH:/usr/bin:/bin: PATH=
while [ -n "$entries" ]; do
    case $entries in /*) PATH=${PATH:+$PATH:}${entries%%:*} ;; esac
    entries=${entries#*:}
done

# The interpreter was recorded at set-up, since PATH may be bare. It is missing in a container that shares the checkout.
python='' package='' has_searched=''

# read_installation FILE: set $python and $package from FILE, and fail unless both exist.
read_installation() {
    [ -f "$1" ] && { IFS= read -r python && IFS= read -r package; } <"$1" && [ -x "$python" ] && [ -f "$package" ]
}

# find_installation: look for one that was upgraded or moved. Its command updates every clone and the user's record.
find_installation() {
    user_record=${USERPROFILE:-${HOME-}}/.agent-sync/tool old_directory=${python%/*}
    ! read_installation "$user_record" || return 0
    [ -z "${AGENTSYNC_INSIDE-}" ] || return 1
    for program in "$old_directory/git-agentsync" "$(command -v git-agentsync)" "${HOME-}/.local/bin/git-agentsync"; do
        [ -x "$program" ] && "$program" --record-installation </dev/null >/dev/null 2>&1 || continue
        ! read_installation "$user_record" || return 0
    done
    return 1
}

can_run() {
    if [ -z "$has_searched" ]; then
        has_searched=1
        read_installation "$state/tool" || find_installation || read_installation "$state/tool"
    fi
    [ -x "$python" ] && [ -f "$package" ]
}

# explain: say that the tool cannot run. One hook of each git command does so.
explain() {
    export AGENTSYNC_EXPLAIN=1 # Python may find other reasons
    can_run || echo "agentsync: sessions do not sync here, as there is no $python; if it is gone for good, install" \
        "again and run \`git agentsync doctor --fix\`, or run \`sh '$state/hooks/remove'\`" >&2
}

# start MODULE ARG...
start() {
    can_run || return 4
    module=$1
    shift
    ${replace_shell-} "$python" -E -P -c "import gc; gc.disable(); from git_agentsync.$module import main; gc.freeze(); gc.enable(); main()" "$@"
}

# `git agentsync doctor` sets this to see whether a hook gets as far as Python.
if [ -n "${AGENTSYNC_PROBE-}" ]; then
    start hook probe
    exit
fi

if [ -d "$state/dispatch" ] && [ -d "$state/../worktrees" ]; then
    . "$state/hooks/worktrees.sh"
    configure_new_worktrees
fi

# in_checkout: false where --git-dir or --work-tree has pointed git at some other folder.
in_checkout() {
    # shellcheck disable=SC3013
    [ -e .git ] && { [ -z "${GIT_DIR-}" ] || [ "$GIT_DIR" -ef "$(unset GIT_DIR && git rev-parse --git-dir)" ]; }
}

# find_own: set $own to this checkout's own git directory.
find_own() {
    own=${GIT_DIR:-.git}
    [ -d "$own" ] || own=$(git rev-parse --git-dir)
}

unlocked() {
    [ -f "$state/unlocked" ]
}

# has_line FILE PATTERN
has_line() {
    [ -f "$1" ] || return 1
    while IFS= read -r line || [ -n "$line" ]; do
        # shellcheck disable=SC2254
        case $line in $2) return 0 ;; esac
    done <"$1"
    return 1
}

# note_place [new]: record this checkout's folder, so that its sessions are still found once it is removed or moved.
note_place() {
    if [ -z "${1-}" ] && [ -f "$state/places" ]; then
        while IFS='	' read -r place _; do [ "$place" != "$PWD" ] || return 0; done <"$state/places"
    fi
    can_run && in_checkout || return 0
    . "$state/hooks/worktrees.sh"
    configure_worktrees # their absolute paths may have changed
    # The copy in the user's folder outlives the clone, for the one that replaces it.
    kept=$(sed -n 4p "$state/tool")
    # shellcheck disable=SC3045
    printf '%s\t%s\t%s\n' "$PWD" "$(date +%s)${1:+ $1}" "$(pwd -W 2>/dev/null || pwd -P)" |
        (umask 077 && tee -a "${kept:-/dev/null}/places" 2>/dev/null >>"$state/places") || :
}

# run_lfs_hook NAME ARG...: Git LFS installs among the saved hooks (see worktrees.sh). Run one that is not chained.
run_lfs_hook() {
    name=$1 saved=$state/../hooks.before-agentsync/$1
    shift
    [ -z "${chained-}" ] && [ -x "$saved" ] && has_line "$saved" "git lfs $name *" || return 0
    has_line "$state/../hooks/$name" "*git lfs $name*" || "$saved" "$@" || :
}

# unseen: whether a commit named on standard input has sessions that were not taken in yet.
unseen() {
    for tree in $(git cat-file --batch-check='%(objectname)'); do
        case $tree in
        *[!0-9a-f]*) ;;
        *) has_line "$state/cache/seen" "$tree" || return 0 ;;
        esac
    done
    return 1
}

# waiting: whether a deferred import may now work. Each line names a path that must exist first.
waiting() {
    [ -f "$state/cache/waiting" ] || return 1
    while IFS= read -r path; do
        [ ! -e "$path" ] || return 0
    done <"$state/cache/waiting"
    return 1
}

# import_from_head: import what the commit that is now checked out has brought.
import_from_head() {
    unlocked && [ -d .agent_sync/sessions ] || return 0
    if unseen <<END; then start hook import; fi
HEAD:.agent_sync
END
    return 0
}

# refresh_files: have the segment files written, sealed or marked, if they or the files that decide that have changed.
refresh_files() {
    [ -d .agent_sync ] && unlocked && can_run || return 0
    case ${GIT_INDEX_FILE-index} in index | */index) ;; *) return 0 ;; esac
    find_own
    [ -d .agent_sync/sessions ] || [ -f "$own/agentsync-staged" ] || return 0
    [ ! -e "$own/index.lock" ] && in_checkout || return 0
    if [ -z "${1-}" ] && [ ! -f "$own/agentsync-staged" ] && [ -f "$own/agentsync-guarded" ]; then
        { IFS= read -r root && read -r form; } <"$own/agentsync-guarded"
        # shellcheck disable=SC3013
        if [ "$root" -ef . ] && [ -z "$(changed_files)" ]; then return 0; fi
    fi
    start hook files </dev/null
    return 0
}

changed_files() {
    find . .gitignore -prune -cnewer "$own/agentsync-guarded" 2>/dev/null
    find .agent_sync/sessions -cnewer "$own/agentsync-guarded" 2>/dev/null
    [ "$form" != readable ] || git ls-files -v .agent_sync/sessions | LC_ALL=C grep '^H .*/[0-9a-f]\{32\}\.jsonl$'
}
