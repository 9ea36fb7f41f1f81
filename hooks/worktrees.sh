# shellcheck shell=sh
# The settings that name a hook directory. A relative path survives a move, a copy and a container mount, but resolves
# only in the main worktree, so linked worktrees get absolute paths.

# set_config FILE NAME VALUE: replace our value of NAME, and keep the user's.
set_config() {
    [ "$(git config --file "$1" "$2")" = "$3" ] || git config --file "$1" --replace-all "$2" "$3" agentsync
}

# set_lfs_hook_directory FILE DIRECTORY: have Git LFS, which rejects any hook but its own, install into DIRECTORY.
# It parses `git config --list` by line, so it takes the second line of this value for a setting. Git does not.
set_lfs_hook_directory() {
    set_config "$1" core.agentsync-lfs "the hook directory of Git LFS, set by git agentsync:
core.hookspath=$2"
}

# redirect_hooks GIT_DIRECTORY PREFIX: worktree scope overrides the local core.hooksPath, which Husky sets repeatedly.
redirect_hooks() {
    set_config "$1/config.worktree" core.hooksPath "$2/agentsync/dispatch" &&
        set_lfs_hook_directory "$1/config.worktree" "$2/hooks"
}

# With extensions.worktreeConfig, these settings would apply to linked worktrees too; see git-worktree(1).
move_main_worktree_settings() {
    for name in core.bare core.worktree; do
        if value=$(git config --file config $name) && [ "$value" != false ]; then
            git config --file config.worktree $name "$value" && git config --file config --unset $name
        fi
    done
}

configure_worktrees() (
    unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
    git_directory=$(git --git-dir="${state:?}/.." rev-parse --absolute-git-dir) && cd "$git_directory" || exit
    case $git_directory in */.git) prefix=.git ;; *) prefix=$git_directory ;; esac
    if [ ! -d agentsync/dispatch ]; then
        [ ! -d worktrees ] || prefix=$git_directory
        set_lfs_hook_directory config "$prefix/hooks.before-agentsync"
        exit
    fi
    if [ "$(git config --file config --type=bool extensions.worktreeConfig)" != true ]; then
        echo 1 >agentsync/worktree-config && git config --file config extensions.worktreeConfig true || exit
    fi
    [ ! -d worktrees ] || move_main_worktree_settings
    redirect_hooks . "$prefix" || exit
    for directory in worktrees/*; do
        [ -f "$directory/gitdir" ] || continue
        redirect_hooks "$directory" "$git_directory" && echo 1 >"$directory/agentsync-redirected" || exit
    done
)

# configure_new_worktrees: `git worktree add` copies config.worktree, and with it the main worktree's relative paths.
configure_new_worktrees() {
    for file in "$state"/../worktrees/*/config.worktree; do
        [ ! -f "$file" ] || [ -f "${file%/*}/agentsync-redirected" ] || configure_worktrees
    done
}
