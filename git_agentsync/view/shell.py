"""Parse a POSIX shell, PowerShell or cmd.exe command line into its invocations and redirects."""

import re
from functools import cache

from msgspec import Struct, field
lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser


class Invocation(Struct):
    words: list[str]  # unquoted; expansions are not evaluated
    stdin: str = ""  # a heredoc or here-string
    has_unknown_arguments: bool = False  # e.g. an unquoted expansion, which could produce any option


class Script(Struct):
    """Everything that a command line could execute or write, without control flow."""

    invocations: list[Invocation] = field(default_factory=list)
    redirect_targets: list[str] = field(default_factory=list)
    nested_commands: list[str] = field(default_factory=list)  # unparsed code in the same language
    method_calls: list[str] = field(default_factory=list)  # lowercase names of .NET methods
    is_incomplete: bool = False  # the line contains a construct that the parser could not analyze


# POSIX shell, parsed with tree-sitter

_CHUNK_SIZE = 256
_MAX_PIPES = 2000  # parsing a pipeline is quadratic in its length
# The grammar's scanner keeps open heredocs in a 1 KiB buffer, and can overflow it.
_MAX_HEREDOC_BYTES = 900
_HEREDOC_START = re.compile(r"""<<-?\s*(?:'(?:\\.|[^'\n])*|"(?:\\.|[^"\n])*|(?:\\.|\S)*)""", re.DOTALL)

_QUOTING = re.compile(r"""\$?'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)""", re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r"""\\([$`"\\])""")
_SUBSTITUTION = re.compile(r"\\.|`([^`]*)|\$\((?!\()([^)]*)", re.DOTALL)


def parse_bash(line: str) -> Script | None:
    """Parse `line` as POSIX shell. Return None on a syntax error or if it exceeds the parser's limits."""
    line = line.replace("\r\n", "\n")
    # The grammar treats a line continuation as whitespace, even inside a word.
    line = re.sub(r"(?<=\w)\\\n(?=\w)", "", line)
    root = _parse_tree(line)
    return None if root is None or root.has_error else _BashVisitor(line).build_script(root)


@cache
def _get_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _parse_tree(line: str) -> Node | None:
    if (
        line.count("|") > _MAX_PIPES
        or sum(len(start) + 8 for start in _HEREDOC_START.findall(line)) > _MAX_HEREDOC_BYTES
    ):
        return None
    # One byte for each character lets a node's offsets index `line`, and keeps code points that C's
    # character tables do not cover away from the scanner.
    source = re.sub(r"[^\t\n -~]", "_", line).encode() + b"\n"
    remaining_reads = 200 + 20 * len(source) // _CHUNK_SIZE

    def read_chunk(offset: int, _point: object) -> bytes:
        # Error recovery can scan the rest of the input again at every token. Ending the input stops it.
        nonlocal remaining_reads
        remaining_reads -= 1
        return source[offset : offset + _CHUNK_SIZE] if remaining_reads > 0 else b""

    root = _get_parser().parse(read_chunk).root_node
    return root if remaining_reads > 0 else None


def _unquote_bash(word: str) -> str:
    return _QUOTING.sub(lambda part: part[1] or part[3] or _ESCAPE_IN_QUOTES.sub(r"\1", part[2] or ""), word)


class _BashVisitor:
    def __init__(self, line: str) -> None:
        self.line = line
        self.script = Script()
        self.redirects: dict[int, list[Node]] = {}  # keyed by the node id of the command that they follow

    def build_script(self, root: Node) -> Script:
        pending = [root]
        while pending:
            node = pending.pop()
            self.visit(node)
            if not self.is_literal_heredoc(node):
                pending += node.named_children
        return self.script

    def get_text(self, node: Node) -> str:
        return self.line[node.start_byte : node.end_byte]

    def is_literal_heredoc(self, node: Node) -> bool:
        if node.type != "heredoc_body" or node.parent is None:
            return False
        starts = (self.get_text(child) for child in node.parent.children if child.type == "heredoc_start")
        return any(re.search(r"""['"\\]""", start) for start in starts)

    def visit(self, node: Node) -> None:
        match node.type:
            case "command":
                self.visit_command(node)
            case "redirected_statement":
                self.attach_redirects(node)
            case "file_redirect":
                self.visit_redirect(node)
            case "variable_assignment":
                self.script.invocations.append(Invocation(["env", _unquote_bash(self.get_text(node))]))
            case "test_command" if re.match(r"\[\s[^>]*\s>", self.get_text(node)):
                # Between single brackets this is a redirect, which the grammar parses as a comparison.
                self.script.is_incomplete = True
            case "compound_statement" if not node.named_children:
                # The `{}` placeholder of `xargs` or `find`, which the grammar parses as an empty group.
                self.script.is_incomplete = True
            case "command_substitution" if "\\`" in self.get_text(node) and self.get_text(node).startswith("`"):
                self.script.is_incomplete = True
            case "expansion" | "heredoc_body" if not self.is_literal_heredoc(node):
                self.collect_unparsed_substitutions(node)

    def collect_unparsed_substitutions(self, node: Node) -> None:
        """Record the command substitutions that the grammar does not parse in heredocs and in `${...}`."""
        parsed = [child for child in node.named_children if child.type in ("command_substitution", "expansion")]
        starts = [node.start_byte, *(child.end_byte for child in parsed)]
        ends = [*(child.start_byte for child in parsed), node.end_byte]
        for start, end in zip(starts, ends, strict=True):
            for substitution in _SUBSTITUTION.finditer(self.line, start, end):
                if not substitution[0].startswith("\\"):
                    self.script.is_incomplete = True
                    self.script.nested_commands.append(substitution[1] or substitution[2] or "")

    def attach_redirects(self, node: Node) -> None:
        # The grammar attaches a trailing redirect to the whole pipeline or list, the shell to its last command.
        body = node.child_by_field_name("body")
        while body is not None and body.type in ("pipeline", "list", "negated_command"):
            body = body.named_children[-1]
        redirects = [child for child in node.named_children if child.type.endswith("_redirect")]
        if body is not None and body.type == "command":
            self.redirects[body.id] = redirects
        elif any(len(redirect.children_by_field_name("destination")) > 1 for redirect in redirects):
            self.script.is_incomplete = True

    def visit_redirect(self, node: Node) -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        target = node.child_by_field_name("destination")
        if ">" not in operator or target is None or target.type == "process_substitution":
            return
        if not (operator == ">&" and target.type == "number"):
            self.script.redirect_targets.append(_unquote_bash(self.get_text(target)))

    def visit_command(self, node: Node) -> None:
        words: list[Node] = []
        stdin = ""
        parts = [*node.named_children, *self.redirects.pop(node.id, ())]
        for part in parts:
            if part.type == "file_redirect":
                # Arguments that follow a redirect are parsed as further targets.
                words += part.children_by_field_name("destination")[1:]
            elif part.type == "herestring_redirect":
                stdin = _unquote_bash(self.get_text(part.children[-1]))
            elif part.type == "heredoc_redirect":
                stdin = "".join(self.get_text(child) for child in part.children if child.type == "heredoc_body")
                words += part.children_by_field_name("argument")
                parts += part.children_by_field_name("redirect")
            elif part.type not in ("variable_assignment", "comment"):
                words.append(part)
        self.add_invocations(words, stdin)

    def add_invocations(self, words: list[Node], stdin: str) -> None:
        end = None
        for word in words:
            text = self.get_text(word)
            # After a long pipeline, or before a backslash, the grammar can merge two lines into one command.
            if end is None or text.startswith("\n") or re.search(r"(?<!\\)\n", self.line[end : word.start_byte]):
                invocation = Invocation([], stdin)
                self.script.invocations.append(invocation)
            end = word.end_byte
            if text := re.sub(r"^(\\?\n)+", "", text):
                invocation.words.append(_unquote_bash(text))
                invocation.has_unknown_arguments |= text[0] in "$`"


# PowerShell and cmd.exe

GROUP_PLACEHOLDER = "$()"  # replaces a group or block, whose statements are listed separately

_STRING = r"""'[^']*'|(?<!`)"(?:`.|[^"`])*\""""
_TOKEN = re.compile(
    rf"""
      (?P<skip>[ \t\r]+|`\r?\n|\#[^\n]*|[\d*]?>&\d)
    | (?P<redirect>[\d*]?>>?)
    | (?P<open>[$@]?\(|@?\{{)
    | (?P<close>[)}}])
    | (?P<end>&&|[;|&\n])
    | (?P<word>=|(?:{_STRING}|\$\{{[\w:]+\}}|[^\s;|&(){{}}>='"])+)
    | (?P<stray>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_WINDOWS_SYNTAX = re.compile(
    r"""
      (?:^|[;|({=])[ \t]*(?:[A-Z][a-z]+(?:Each|To|From)?-[A-Z][A-Za-z]+
                          |(?i:(?:get|set|new|remove|select|where|foreach|write)-(?:[a-z]*item|content|object|host)))\b
    | ^[ \t]*(?:\$[\w:]+[ \t]*=|&\ |\[[\w.]+\]::)
    | (?<!\S)(?:[A-Za-z]:|\.\.?)\\
    """,
    re.VERBOSE | re.MULTILINE,
)
_VALUE = re.compile(r"""[$'"\[,!-]|\.[A-Za-z]+$|\d+$""")
_OPERATOR = re.compile(r"[-+*,.\[]|[/%]$|\$\(\)$")
_PROGRAM = re.compile(r"""["'].*\.(exe|bat|cmd)["']$""", re.IGNORECASE)
_CMD_CONDITION = re.compile(r"if (not )?(exist|defined|errorlevel) \S+ |for (\S+ ){1,3}in \$\(\) do ", re.IGNORECASE)
_METHOD = re.compile(r"(?:\.|::)(\w+)$")


def is_windows_command(line: str) -> bool:
    """Return whether `line` has cmdlets, PowerShell syntax or Windows paths outside quotes and heredocs."""
    return bool(_WINDOWS_SYNTAX.search(re.sub(_STRING, "''", line.partition("<<")[0])))


def parse_windows(line: str) -> Script:
    """Split `line` at unquoted punctuation. Accepts any input, so it is also the fallback for invalid POSIX shell."""
    script = Script()
    statements: list[list[str]] = [[]]  # one for each open bracket
    previous = ""
    expects_target = False
    for token in _TOKEN.finditer(line):
        text = token[0]
        match token.lastgroup:
            case "word" if expects_target:
                script.redirect_targets.append(_unquote_windows(text))
                expects_target = False
            case "word":
                statements[-1].append(text)
                _collect_subexpressions(text, script)
            case "redirect":
                expects_target = True
            case "open":
                if text == "(" and (method := _METHOD.search(previous)):
                    script.method_calls.append(method[1].lower())
                statements[-1].append(GROUP_PLACEHOLDER)
                statements.append([])
            case "close" if len(statements) > 1:
                _add_statement(statements.pop(), script)
            case "end":
                _add_statement(statements[-1], script)
                statements[-1] = ["&"] if text == "&" else []
            case "close" | "stray":
                script.is_incomplete = True
        previous = text
    if len(statements) > 1 or expects_target:
        script.is_incomplete = True
    for words in statements:
        _add_statement(words, script)
    return script


def _unquote_windows(word: str) -> str:
    return re.sub(_STRING, lambda string: string[0][1:-1], word)


def _collect_subexpressions(word: str, script: Script) -> None:
    if word.startswith("'") and word.count("'") == 2 and word.endswith("'"):
        return
    if re.search(r'`[^nt"]', word):
        script.is_incomplete = True
    if "$(" in word:
        subexpressions = re.findall(r"\$\(((?:[^()]|\([^()]*\))*)\)", word)
        script.nested_commands += subexpressions
        if len(subexpressions) != word.count("$("):
            script.is_incomplete = True


def _add_statement(words: list[str], script: Script) -> None:
    """Add the invocation in the statement `words` to `script`, unless the statement is only an expression."""
    condition = _CMD_CONDITION.match(" ".join(word.replace(" ", "_") for word in words))
    start = condition[0].count(" ") if condition else 0
    while words[start + 1 : start + 2] in (["="], ["in"]) and (words[start + 1] == "=" or words[start][0] == "$"):
        if "." in words[start] or ":" in words[start]:  # a property, or the environment
            script.is_incomplete = True
        start += 2
    words = words[start:]
    if words[:1] == ["&"]:
        words = words[1:]
    elif words and _VALUE.match(words[0]) and not _PROGRAM.match(words[0]):
        if "=" in words or (words[1:] and words[0] not in ("-not", "!") and not _OPERATOR.match(words[1])):
            script.is_incomplete = True
        return
    # `=` is a separate token for assignments; within an argument, rejoin it with the adjacent words.
    joined = "\0".join(map(_unquote_windows, words)).replace("\0=\0", "=")
    if words:
        script.invocations.append(Invocation(joined.split("\0")))
