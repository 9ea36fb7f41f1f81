"""Classify the risk of a command line or a file write from its text. Unknown input is never `readOnly`."""

import base64
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from itertools import dropwhile, takewhile

from msgspec import Struct

from git_agentsync.view.shell import GROUP_PLACEHOLDER, Invocation, is_windows_command, parse_bash, parse_windows


class Risk(StrEnum):
    READ_ONLY = "readOnly"
    MUTATING = "mutating"
    DESTRUCTIVE = "destructive"


READ_ONLY, MUTATING, DESTRUCTIVE = _RISK_ORDER = tuple(Risk)


def _max_risk(*risks: Risk) -> Risk:
    return max(risks, key=_RISK_ORDER.index, default=READ_ONLY)


# File writes

_SINK_PATH = re.compile(r"/dev/(null|stdout|stderr|tty|fd/\d+)|nul:?|\$null")

# Paths that git cannot restore, or that control code execution or authentication.
_SENSITIVE_PATH = re.compile(
    r"""
      ^(/private)?/(etc|boot|bin|sbin|lib|lib64|sys|proc|system|usr/(local/)?(bin|sbin|lib))(/|$)
    | ^/dev/(?!shm/)
    | ^([a-z]:|/mnt/[a-z]|/[a-z])/(windows|program\ files(\ \(x86\))?)(/|$)
    | (^|/)\.(git|ssh|gnupg|aws|kube)(/|$)
    | (^|/)\.(bashrc|bash_profile|profile|zshrc|zshenv|zprofile|gitconfig|git-credentials|netrc|pypirc)$
    | (^|/)\.env(\.(?![\w.]{0,40}(example|sample|template|dist)$)[\w.]{1,40})?$
    | (^|/)(id_(rsa|ecdsa|ed25519)|\$profile|microsoft\.powershell_profile\.ps1)$
    | \.(pem|key|p12|pfx)$
    """,
    re.VERBOSE,
)


def classify_write(path: str, *, deleted: bool = False) -> Risk:
    """Return the risk of writing or deleting `path`, a POSIX or Windows path."""
    normalized_path = posixpath.normpath(path.replace("\\", "/").lower())
    if deleted:
        return DESTRUCTIVE
    if _SINK_PATH.fullmatch(normalized_path):
        return READ_ONLY
    return DESTRUCTIVE if _SENSITIVE_PATH.search(normalized_path) else MUTATING


# Argument parsing, without a complete option list for the program


def _has_option(arguments: Sequence[str], options: str) -> bool:
    """Return whether one of the space-separated `options` is given. `-f` matches `-rf`, `--output` `--out=x`."""
    option_names = options.split()
    letters = {option[1] for option in option_names if len(option) == 2 and option[0] == "-"}
    for word in arguments:
        if word == "--":
            break
        name = word.partition("=")[0]
        if name in option_names or (name.startswith("--") and any(option.startswith(name) for option in option_names)):
            return True
        if word.startswith("-") and not word.startswith("--") and not letters.isdisjoint(word):
            return True
    return False


def _skip_options(arguments: Sequence[str], value_options: str = "") -> list[str]:
    """Return the words from the first operand on. Each of `value_options` consumes the next word."""
    return list(arguments[_find_next_operand(arguments, 0, value_options) :])


def _get_operands(arguments: Sequence[str], value_options: str = "") -> list[str]:
    matches = []
    index = -1
    while (index := _find_next_operand(arguments, index + 1, value_options)) < len(arguments):
        matches.append(arguments[index])
    return matches


def _get_option_values(arguments: Sequence[str], options: str) -> list[str]:
    """Return the values of the space-separated `options`, as in `-e x`, `-ne x`, `-ex` and `--expression=x`."""
    matches = []
    for word, next_word in zip(arguments, [*arguments[1:], ""], strict=False):
        for option in options.split():
            if _ends_with_option(word, option):
                matches.append(next_word)
            elif word.startswith(prefix := option if len(option) == 2 else f"{option}="):
                matches.append(word.removeprefix(prefix))
    return matches


def _ends_with_option(word: str, option: str) -> bool:
    clustered = len(option) == 2 and word.startswith("-") and word[1:].isalpha() and word[-1] == option[1]
    return clustered or word == option


def _find_next_operand(arguments: Sequence[str], index: int, value_options: str) -> int:
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if any(_ends_with_option(arguments[index], option) for option in value_options.split()) else 1
    return index


# git. A command is destructive if it can lose uncommitted work, a ref or a reflog entry.

_GIT_VALUE_OPTIONS = "-C -c --git-dir --work-tree --namespace"

_GIT_READ_ONLY_COMMANDS = re.compile(
    r"blame|cat-file|check-(attr|ignore|ref-format)|cherry|count-objects|describe|diff(-files|-index|-tree)?"
    r"|for-each-ref|fsck|grep|help|log|ls-(files|remote|tree)|merge-base|name-rev|range-diff|rev-(list|parse)"
    r"|shortlog|show(-branch|-ref)?|status|var|verify-(commit|tag)|version|whatchanged"
)
_GIT_DISPLAY_SETTING = re.compile(r"color\..*|core\.quotepath=.*|core\.pager=(cat)?", re.IGNORECASE)
_GIT_DESTRUCTIVE_OPTIONS = {
    "branch": "-D -M -C -f --force",
    "checkout": "-f --force -B -p --patch --ours --theirs",
    "gc": "--prune",
    "push": "-f --force --force-with-lease -d --delete --mirror --prune",
    "reset": "--hard",
    "switch": "-f --force --discard-changes -C --force-create",
    "tag": "-d --delete -f --force",
    "update-ref": "-d",
}
# Subcommand -> (read-only verbs, destructive verbs). "" matches an invocation without a verb.
_GIT_VERBS = {
    "lfs": ({"ls-files", "status", "env"}, {"prune"}),
    "notes": ({"", "list", "show"}, {"remove", "prune"}),
    "reflog": ({"", "show", "list", "exists", "HEAD"}, {"expire", "delete", "drop"}),
    "remote": ({"", "show", "get-url"}, {"remove", "rm"}),
    "stash": ({"list", "show"}, {"drop", "clear"}),
    "submodule": ({"", "status", "summary"}, {"deinit"}),
    "worktree": ({"list"}, {"remove"}),
}
_GIT_LIST_OPTIONS = "-l --list --contains --no-contains --merged --no-merged --points-at"
_GIT_REF_EDIT_OPTIONS = "-d --delete -m --move -c --copy -u --set-upstream-to --unset-upstream --edit-description"
_GIT_CONFIG_EDIT_OPTIONS = "-e --edit --add --unset --unset-all --replace-all --remove-section --rename-section"


def _classify_git(arguments: list[str]) -> Risk:
    rest = _skip_options(arguments, _GIT_VALUE_OPTIONS)
    global_options = arguments[: len(arguments) - len(rest)]
    # A setting can name a program for git to run.
    overrides_config = _has_option(global_options, "--exec-path --config-env") or not all(
        map(_GIT_DISPLAY_SETTING.fullmatch, _get_option_values(global_options, "-c"))
    )
    return _max_risk(
        MUTATING if overrides_config else READ_ONLY, _classify_git_subcommand(rest[0], rest[1:]) if rest else READ_ONLY
    )


def _classify_git_subcommand(name: str, arguments: list[str]) -> Risk:
    if name in ("add", "clean", "prune", "push", "rm") and _has_option(arguments, "-n --dry-run"):
        return READ_ONLY
    if name in _GIT_VERBS:
        read_only_verbs, destructive_verbs = _GIT_VERBS[name]
        verb = next(iter(_get_operands(arguments, "-n -m")), "")
        return READ_ONLY if verb in read_only_verbs else DESTRUCTIVE if verb in destructive_verbs else MUTATING
    if _has_option(arguments, _GIT_DESTRUCTIVE_OPTIONS.get(name, "")) or _is_git_destructive(name, arguments):
        return DESTRUCTIVE
    return READ_ONLY if _is_git_read_only(name, arguments) else MUTATING


def _is_git_destructive(name: str, arguments: list[str]) -> bool:
    match name:
        case "checkout":
            operands = _get_operands(arguments, "-b --orphan")
            # A single operand is a branch or a file; treat it as a file if it looks like a path.
            return (
                "--" in arguments
                or len(operands) > 1
                or any(re.search(r"^\.|[*/]$|\.[a-z]{1,4}$", n) for n in operands)
            )
        case "restore":
            return not _has_option(arguments, "-S --staged") or _has_option(arguments, "-W --worktree")
        case "push":
            return any(refspec.startswith(("+", ":")) for refspec in arguments)
        case "rm":
            return not _has_option(arguments, "--cached")
    return name in ("clean", "filter-branch", "filter-repo", "prune")


def _is_git_read_only(name: str, arguments: list[str]) -> bool:
    operands = _get_operands(arguments, "--file --sort --format")
    match name:
        case "branch" | "tag":
            return not _has_option(arguments, _GIT_REF_EDIT_OPTIONS) and (
                not operands or _has_option(arguments, _GIT_LIST_OPTIONS)
            )
        case "config":
            is_query = _has_option(arguments, "-l --list --get --get-all --get-regexp") or operands[:1] in (
                ["get"],
                ["list"],
            )
            return not _has_option(arguments, _GIT_CONFIG_EDIT_OPTIONS) and (
                is_query or (len(operands) == 1 and "." in operands[0])
            )
        case "symbolic-ref":
            return len(operands) == 1 and not _has_option(arguments, "-d --delete")
        case "apply":
            return _has_option(arguments, "--check --stat --numstat") and not _has_option(arguments, "--apply")
    has_side_effects = _has_option(arguments, "--output -O --open-files-in-pager --lost-found --upload-pack")
    return bool(_GIT_READ_ONLY_COMMANDS.fullmatch(name)) and not has_side_effects


# Individual programs


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Read-only with any arguments.
_READ_ONLY_PROGRAMS = _split_names("""
    : [ b2sum basename break cal cat cd cksum cmp column comm continue cut df diff dirname du echo egrep exit expand
    expr false fgrep fold free getconf getent grep groups head hexdump id jobs join jq locale ls lsblk lscpu lsof
    md5sum more netstat nl nproc od paste pgrep popd printenv printf ps pushd pwd read readlink realpath return rev
    seq set sha1sum sha256sum sha512sum shasum shift sleep stat strings sw_vers tac tail test tr true type uname
    uptime wait wc whereis which who whoami zcat zgrep
    chdir cls dir findstr rem systeminfo tasklist ver where
    ? fl ft gc gci gcm gi gl gm gps measure select sl sls
""")
_DESTRUCTIVE_PROGRAMS = _split_names("""
    blkdiscard dropdb dropuser fdisk halt killall mke2fs mkfs mkswap parted pkill poweroff reboot rimraf rm rmdir
    shred shutdown srm truncate unlink userdel wipefs
    clc del diskpart erase format rd ri spps taskkill
""")
_READ_ONLY_CMDLET = re.compile(
    r"(get|test|select|where|sort|measure|compare|group|resolve|split|join|convertto|convertfrom)-"
    r"(\w*(item|object|path|property)|content|string|location|process|service|command|member|date|help|variable"
    r"|filehash|acl|alias|module|json|csv|computerinfo|ciminstance|psdrive|nettcpconnection|executionpolicy|unique)"
    r"|format-(table|list|wide|hex)|out-(string|null|host)|write-(host|output|error|warning|verbose)"
    r"|(set|push|pop)-location|start-sleep|import-csv|clear-host"
)
_DESTRUCTIVE_CMDLET = re.compile(r"(remove|clear)-\w+|stop-(process|computer)|restart-computer|format-volume")

# Programs that are read-only unless one of these options is given.
_MUTATING_OPTIONS = {
    "base64": "-o --output",
    "fd": "-x -X --exec --exec-batch",
    "file": "-C --compile",
    "less": "-o -O --log-file",
    "rg": "--pre --hostname-bin",
    "sort": "-o --output --compress-program",
    "tree": "-o -R",
    "yq": "-i --inplace -s --split-exp",
}
_DESTRUCTIVE_OPTIONS = {
    "robocopy": "/MIR /mir /PURGE /purge",
    "rsync": "--del --delete --delete-before --delete-during --delete-after --delete-excluded --remove-source-files",
}
_EVERY_OPERAND_WRITTEN = _split_names("add-content chmod chown mv out-file set-content touch")
_LAST_OPERAND_WRITTEN = _split_names("copy copy-item cp install ln move move-item")
_DATABASE_CLIENTS = _split_names("duckdb mariadb mongosh mysql psql redis-cli sqlcmd sqlite3")
_DESTRUCTIVE_QUERY = re.compile(
    r"\b(drop\s+(table|database|schema|column)|truncate|delete\s+from|flush(all|db)|dropDatabase|deleteMany)\b", re.I
)

# Programs with subcommands: (read-only pattern, destructive pattern), matched against the operands.
_CONTAINER_PATTERNS = (
    r"(\w+ )?(?<!run )(?<!exec )(?<!tag )(ps|ls|logs|inspect)|images|info|version|top|stats|history",
    r"((container|image|volume|network|system|builder|compose) )?(rm|rmi|prune|kill)",
)
_NODE_PACKAGE_PATTERNS = (r"ls|list|view|info|outdated|why|root|config (get|list)", r"unpublish")
_SYSTEM_PACKAGE_PATTERNS = (r"list|search|show|info|policy", r"remove|purge|autoremove|uninstall")
_SUBCOMMANDS = {
    **dict.fromkeys(("docker", "podman", "docker-compose"), _CONTAINER_PATTERNS),
    **dict.fromkeys(("npm", "pnpm", "yarn"), _NODE_PACKAGE_PATTERNS),
    **dict.fromkeys(("apt", "apt-get", "apt-cache", "brew", "dnf", "yum", "winget"), _SYSTEM_PACKAGE_PATTERNS),
    **dict.fromkeys(("pip", "pip3", "uv"), (r"(pip )?(list|show|freeze|check)", "")),
    **dict.fromkeys(("terraform", "tofu"), (r"show|output|validate|version|state (list|show)", r"destroy|state rm")),
    **dict.fromkeys(("az", "gcloud"), ("", r"(\S+ ){1,3}(delete|rm)")),
    "aws": (r"s3 ls|\S+ (describe|list)-\S+", r"s3 (rm|rb)|\S+ (delete|terminate)-\S+"),
    "gh": (r"(pr|issue|repo|run|release|workflow|auth) (view|list|diff|checks|status)|search", r"\S+ delete"),
    "go": (r"version|doc", ""),
    "helm": (r"list|status|get|history", r"uninstall|delete"),
    "kubectl": (r"get|describe|logs|top|explain|version", r"delete|drain"),
    "reg": (r"query", r"delete"),
    "systemctl": (r"status|show|cat|is-\w+|list-\S+", r"poweroff|reboot|halt|kill"),
}
_TOOLCHAINS = _split_names(
    "cargo clang cmake gcc java make mypy node perl php pytest python python3 ruby ruff rustc tsc"
)

_SED_ADDRESS = r"(?:\d+(?:~\d+)?|\$|\+\d+|/(?:\\.|[^/\\])*/I?)"
_SED_READ_ONLY_COMMAND = re.compile(
    rf"[\s;}}]+|(?:{_SED_ADDRESS}(?:,{_SED_ADDRESS})?)?\s*!?"
    r"(?:[pdqnNlPDhHgGx={]|[sy]([/|#,:@])(?:(?:\\.|(?!\1)[^\\])*\1){2}[gipI\d]*)"
)
_AWK_SIDE_EFFECT = re.compile(r"system|@|(?<!\|)\|(?!\|)")
_CURL_READ_ONLY_OPTION = re.compile(
    r"-[sSLfIiksvgm46HAu\d]+|--(silent|show-error|location|fail|head|header|max-time|insecure)"
)


def _classify_program(name: str, arguments: list[str], stdin: str, *, has_unknown_arguments: bool) -> Risk:
    """Return the risk of a program, excluding commands that it executes. `name` is a lowercase basename, no `.exe`."""
    if name in _READ_ONLY_PROGRAMS or _READ_ONLY_CMDLET.fullmatch(name):
        return READ_ONLY
    if name.partition(".")[0] == "mkfs" or name in _DESTRUCTIVE_PROGRAMS or _DESTRUCTIVE_CMDLET.fullmatch(name):
        return DESTRUCTIVE
    if name in _DATABASE_CLIENTS and _DESTRUCTIVE_QUERY.search(" ".join([*arguments, stdin])):
        return DESTRUCTIVE
    return _max_risk(MUTATING if has_unknown_arguments else READ_ONLY, _classify_arguments(name, arguments))


def _classify_arguments(name: str, arguments: list[str]) -> Risk:
    if arguments in (["--version"], ["--help"]) and (name in _TOOLCHAINS or name in _SUBCOMMANDS):
        return READ_ONLY
    if name in _PROGRAM_CLASSIFIERS:
        return _PROGRAM_CLASSIFIERS[name](arguments)
    if name in _SUBCOMMANDS:
        return _classify_subcommand(name, arguments)
    if name in _MUTATING_OPTIONS:
        return _read_only_if(not _has_option(arguments, _MUTATING_OPTIONS[name]))
    if name in _EVERY_OPERAND_WRITTEN:
        return _classify_writes(_get_operands(arguments))
    if name in _LAST_OPERAND_WRITTEN:
        return _classify_writes(_get_operands(arguments)[-1:])
    return DESTRUCTIVE if _has_option(arguments, _DESTRUCTIVE_OPTIONS.get(name, "")) else MUTATING


def _read_only_if(condition: object) -> Risk:
    return READ_ONLY if condition else MUTATING


def _classify_writes(paths: list[str]) -> Risk:
    return _max_risk(MUTATING, *map(classify_write, paths))


def _classify_subcommand(name: str, arguments: list[str]) -> Risk:
    words = " ".join(_get_operands(arguments, "-n --namespace --context --profile --region -R --repo --file")) + " "
    is_read_only, is_destructive = (pattern and re.match(f"(?:{pattern}) ", words) for pattern in _SUBCOMMANDS[name])
    if is_destructive or ("down" in arguments and _has_option(arguments, "-v --volumes")) or "-destroy" in arguments:
        return DESTRUCTIVE
    return _read_only_if(is_read_only)


def _classify_sed(arguments: list[str]) -> Risk:
    operands = _get_operands(arguments, "-e --expression")
    programs = _get_option_values(arguments, "-e --expression")
    if _has_option(arguments, "-i -I --in-place"):
        return _classify_writes(operands if programs else operands[1:])
    return _read_only_if(
        not _has_option(arguments, "-f --file") and all(map(_is_sed_read_only, programs or operands[:1]))
    )


def _is_sed_read_only(program: str) -> bool:
    position = 0
    while command := _SED_READ_ONLY_COMMAND.match(program, position):
        position = command.end()
    return position == len(program)


def _classify_awk(arguments: list[str]) -> Risk:
    program = "".join(_get_operands(arguments, "-F -v")[:1])
    redirects = ">" in program.partition("print")[2]
    unknown_options = any(word.startswith("-") and word[:2] not in ("-F", "-v") for word in arguments)
    return _read_only_if(not (unknown_options or redirects or _AWK_SIDE_EFFECT.search(program)))


def _classify_find(arguments: list[str]) -> Risk:
    if "-delete" in arguments:
        return DESTRUCTIVE
    return _read_only_if(not any(word.startswith(("-fprint", "-fls")) for word in arguments))


def _classify_curl(arguments: list[str]) -> Risk:
    if "DELETE" in _get_option_values(arguments, "-X --request"):
        return DESTRUCTIVE
    if all(_CURL_READ_ONLY_OPTION.fullmatch(word) for word in arguments if word.startswith("-")):
        return READ_ONLY
    return _classify_writes(_get_option_values(arguments, "-o --output"))


def _classify_tar(arguments: list[str]) -> Risk:
    options = [word for index, word in enumerate(arguments) if index == 0 or word.startswith("-")]
    is_listing = any(re.fullmatch(r"-?\w*t\w*|--list", word) for word in options)
    return _read_only_if(is_listing and all(re.fullmatch(r"-?[tvfzjJ]+|--list", word) for word in options))


def _classify_date(arguments: list[str]) -> Risk:
    formats = _get_operands(arguments, "-d --date -r")
    options = [word for word in arguments if not word.startswith("-I")]  # `-Iseconds` is not an option cluster
    return _read_only_if(not _has_option(options, "-s --set") and all(word.startswith("+") for word in formats))


_PROGRAM_CLASSIFIERS: dict[str, Callable[[list[str]], Risk]] = {
    **dict.fromkeys(("awk", "gawk", "mawk"), _classify_awk),
    **dict.fromkeys(
        ("uniq", "xxd"), lambda words: _read_only_if(len(_get_operands(words, "-f -l -s")) + ("-" in words) < 2)
    ),
    # With anything but a script block, these call a method by its name.
    **dict.fromkeys(("%", "foreach", "foreach-object"), lambda words: _read_only_if(set(words) <= {GROUP_PLACEHOLDER})),
    "crontab": lambda words: DESTRUCTIVE if _has_option(words, "-r") else _read_only_if(words == ["-l"]),
    "curl": _classify_curl,
    "date": _classify_date,
    "dd": lambda words: DESTRUCTIVE if any(word.startswith("of=") for word in words) else READ_ONLY,
    "find": _classify_find,
    "git": _classify_git,
    "hostname": lambda words: _read_only_if(not _get_operands(words)),
    "kill": lambda words: READ_ONLY if words[:1] in (["-0"], ["-l"]) else DESTRUCTIVE,
    "node": lambda words: _read_only_if(words == ["-v"]),
    "sed": _classify_sed,
    "tar": _classify_tar,
    "tee": lambda words: _max_risk(*map(classify_write, _get_operands(words))),
    "unzip": lambda words: _read_only_if(words[:1] in (["-l"], ["-p"], ["-t"])),
}


# Command lines, including wrappers and nested shells

_MAX_COMMAND_LENGTH = 100_000
_MAX_NESTING_DEPTH = 12


class _Code(Struct):
    text: str
    is_windows: bool = False


class _Wrapper(Struct):
    """A program whose arguments end in a command."""

    value_options: str = ""  # its options that take a value
    operand_count: int = 0  # operands of its own before the command
    mutating_options: str = ""  # options with which it does more than run the command
    min_risk: Risk = READ_ONLY
    uses_shell: bool = False  # it passes the command to a shell as one string
    appends_arguments: bool = False  # it appends arguments that are not in the command line


_WRAPPERS = {
    # `parse_windows` returns keywords as program names.
    **dict.fromkeys(("!", "catch", "do", "elif", "else", "elseif", "then", "try", "while"), _Wrapper()),
    **dict.fromkeys(("builtin", "busybox", "call", "command", "coproc", "exec", "if", "setsid"), _Wrapper()),
    **dict.fromkeys(
        ("doas", "sudo"), _Wrapper("-u -g -h -p -C -D -R -T -U --user --group", mutating_options="-e -i -s --edit")
    ),
    **dict.fromkeys(("bunx", "nohup", "npx"), _Wrapper(min_risk=MUTATING)),
    **dict.fromkeys(("chroot", "flock"), _Wrapper("-w", operand_count=1, min_risk=MUTATING)),
    "env": _Wrapper("-u -C --unset --chdir", mutating_options="-S --split-string"),
    "eval": _Wrapper(uses_shell=True),
    "iex": _Wrapper(min_risk=MUTATING, uses_shell=True),
    "invoke-expression": _Wrapper(min_risk=MUTATING, uses_shell=True),
    "ionice": _Wrapper("-c -n", mutating_options="-p"),
    "nice": _Wrapper("-n"),
    "parallel": _Wrapper("-j", min_risk=MUTATING, uses_shell=True),
    "ssh": _Wrapper("-p -i -o -l -F -J -L -R -D", operand_count=1, min_risk=MUTATING, uses_shell=True),
    "stdbuf": _Wrapper("-i -o -e"),
    "time": _Wrapper("-f -o", mutating_options="-o --output"),
    "timeout": _Wrapper("-s -k --signal --kill-after", operand_count=1),
    "trap": _Wrapper(min_risk=MUTATING, uses_shell=True),
    "watch": _Wrapper("-n --interval", uses_shell=True),
    "wsl": _Wrapper("-d -u --cd", min_risk=MUTATING),
    "xargs": _Wrapper("-a -d -E -I -L -n -P -s --max-args --max-procs --delimiter", appends_arguments=True),
}
_WRAPPER_SUBCOMMANDS = {
    **dict.fromkeys(("uv run", "poetry run", "bundle exec", "pnpm exec"), _Wrapper("--with", min_risk=MUTATING)),
    **dict.fromkeys(("docker exec", "podman exec", "kubectl exec"), _Wrapper("-e -u -w -c -n", 1, min_risk=MUTATING)),
}
_SHELLS = {"ash", "bash", "dash", "fish", "ksh", "sh", "su", "zsh"}
_EXEC_OPTIONS = {"find": ("-exec", "-execdir", "-ok", "-okdir"), "fd": ("-x", "-X", "--exec", "--exec-batch")}

_SYSTEM_DIRECTORY = re.compile(r"|(/usr(/local)?|/opt/homebrew)?/s?bin/|[a-z]:/(windows|program files)/.*")
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=")
# Environment variables that control which code a program loads or executes.
_CODE_LOADING_ASSIGNMENT = re.compile(
    r"(PATH|(BASH_)?ENV|(LD|DYLD|GIT|LESS|PYTHON|PERL)\w*|\w*(PAGER|EDITOR|CONFIG|CONFIG_PATH|OPTIONS))\+?=(?!cat$|0?$)"
)
_PURE_METHOD = re.compile(
    r"to(string|upper|lower)|trim\w*|split|join|substring|contains|\w+with|\w*indexof|pad\w+|round|readall\w+|exists"
)

_Part = Risk | Invocation | _Code


def classify_command(line: str) -> Risk:
    """Return the highest risk of anything that `line` could execute in a POSIX shell, PowerShell or cmd.exe."""
    return _classify_part(_Code(line), 0)


def _classify_part(part: _Part, depth: int) -> Risk:
    if isinstance(part, Risk):
        return part
    if depth > _MAX_NESTING_DEPTH:
        return MUTATING
    children = _expand_code(part) if isinstance(part, _Code) else _expand_invocation(part)
    return _max_risk(*{_classify_part(child, depth + 1) for child in children})


def _expand_code(code: _Code) -> Iterator[_Part]:
    text = code.text[:_MAX_COMMAND_LENGTH]
    is_windows = code.is_windows or is_windows_command(text)
    script = parse_windows(text) if is_windows else parse_bash(text)
    if script is None or text != code.text or not text.strip():
        yield MUTATING
    script = script or parse_windows(text)
    yield MUTATING if script.is_incomplete else READ_ONLY
    for method in script.method_calls:
        if not _PURE_METHOD.fullmatch(method):
            yield DESTRUCTIVE if method.startswith(("delete", "kill")) else MUTATING
    yield from map(classify_write, script.redirect_targets)
    yield from script.invocations
    yield from (_Code(nested_commands, is_windows) for nested_commands in script.nested_commands)


def _expand_invocation(invocation: Invocation) -> Iterator[_Part]:
    assignments = list(takewhile(_ASSIGNMENT.match, invocation.words))
    if any(map(_CODE_LOADING_ASSIGNMENT.match, assignments)) or (
        invocation.has_unknown_arguments and not invocation.words
    ):
        yield MUTATING
    if len(assignments) == len(invocation.words):
        return
    program, *arguments = invocation.words[len(assignments) :]
    directory, slash, name = program.replace("\\", "/").lower().rpartition("/")
    name = name.removesuffix(".exe")
    if not _SYSTEM_DIRECTORY.fullmatch(directory + slash):
        yield MUTATING  # `./ls` is an arbitrary program

    if name == "command" and arguments[:1] in (["-v"], ["-V"]):
        yield READ_ONLY
    elif name in _WRAPPERS:
        yield from _expand_wrapper(_WRAPPERS[name], arguments, invocation)
    elif wrapper := _WRAPPER_SUBCOMMANDS.get(" ".join([name, *arguments[:1]])):
        yield from _expand_wrapper(wrapper, arguments[1:], invocation)
    elif name in _SHELLS:
        yield _extract_shell_code(arguments, invocation.stdin)
    elif name in ("powershell", "pwsh", "cmd"):
        yield _extract_windows_code(arguments)
    else:
        yield _classify_program(
            name, arguments, invocation.stdin, has_unknown_arguments=invocation.has_unknown_arguments
        )
        yield from _extract_executed_commands(name, arguments)


def _expand_wrapper(wrapper: _Wrapper, arguments: list[str], invocation: Invocation) -> Iterator[_Part]:
    rest = _skip_options(arguments, wrapper.value_options)
    yield (
        MUTATING if _has_option(arguments[: len(arguments) - len(rest)], wrapper.mutating_options) else wrapper.min_risk
    )
    command = _skip_options(rest[wrapper.operand_count :], wrapper.value_options)
    if wrapper.uses_shell:
        yield _Code(" ".join(command) or invocation.stdin)
    else:
        # PowerShell's conditions and blocks are classified as separate statements.
        words = list(dropwhile(GROUP_PLACEHOLDER.__eq__, command))
        yield Invocation(
            words, invocation.stdin, invocation.has_unknown_arguments or (wrapper.appends_arguments and bool(words))
        )


def _extract_shell_code(arguments: list[str], stdin: str) -> _Part:
    rest = _skip_options(arguments, "-o -O")
    if _has_option(arguments[: len(arguments) - len(rest)], "-c"):
        return _Code(rest[0] if rest else "")
    return MUTATING if rest else _Code(stdin)


def _extract_windows_code(arguments: list[str]) -> _Part:
    for index, word in enumerate(arguments, 1):
        option = word.lower()
        if option in ("-c", "-command", "/c", "//c", "/k"):
            return _Code(" ".join(arguments[index:]), is_windows=True)
        if option in ("-f", "-file") or option.endswith(".ps1"):
            break
        if option in ("-e", "-ec", "-enc", "-encodedcommand"):
            try:
                return _Code(base64.b64decode(arguments[index]).decode("utf-16-le"), is_windows=True)
            except IndexError, ValueError:
                break
    return MUTATING


def _extract_executed_commands(name: str, arguments: list[str]) -> Iterator[_Part]:
    """Yield the commands that `find`, `fd` or `git` executes as subprocesses."""
    if name in _EXEC_OPTIONS:
        words = iter(arguments)
        for word in words:
            if word in _EXEC_OPTIONS[name]:
                yield Invocation(list(takewhile(lambda argument: argument not in (";", "+"), words)))
    elif name == "git":
        rest = _skip_options(arguments, _GIT_VALUE_OPTIONS)
        if rest[:2] in (["submodule", "foreach"], ["bisect", "run"]):
            yield _Code(" ".join(_skip_options(rest[2:])))
        elif rest[:1] == ["rebase"]:
            yield from map(_Code, _get_option_values(rest, "-x --exec"))
