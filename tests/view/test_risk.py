from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from git_agentsync.view.risk import Risk, classify_command, classify_write


def read_labelled_commands():
    for line in (Path(__file__).parent / "data" / "commands.txt").read_text("utf-8").splitlines():
        if line.strip("[]") in list(Risk):
            label = line.strip("[]")
        elif line and not line.startswith("#"):
            yield line.replace("⏎", "\n"), label


LABELLED_COMMANDS = list(read_labelled_commands())
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
FRAGMENTS = [*"'\"`\\(){}[]|&;<>$#=\n\0 \ud800\U000e0041", "<<", "$(", "${", "EOF", "ls ", "sudo ", "-c ", "Get-Item "]


@pytest.mark.parametrize(("command", "label"), LABELLED_COMMANDS)
def test_model_labelled_command(command, label):
    assert classify_command(command) == label


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("/dev/null", "readOnly"),
        ("NUL", "readOnly"),
        ("src/app.py", "mutating"),
        ("/usr/src/app/etc/config.py", "mutating"),
        (".github/workflows/ci.yml", "mutating"),
        (".env.local.example", "mutating"),
        (r"C:\work\windows\main.c", "mutating"),
        ("", "mutating"),
        ("/work/app/.env.production", "destructive"),
        ("/work/app/.git/hooks/pre-push", "destructive"),
        ("/tmp/../etc/passwd", "destructive"),
        (r"C:\Users\Ada\.SSH\config", "destructive"),
        (r"C:\Windows\system.ini", "destructive"),
        ("certs/server.key", "destructive"),
    ],
)
def test_written_path(path, label):
    assert classify_write(path) == label


def test_deleting_any_file_is_destructive():
    assert classify_write("src/app.py", deleted=True) == "destructive"


@pytest.mark.parametrize(
    "unit",
    ["(", ")", "$(", '"$(', "${", "a|", "a=(", "<<a ", "<<a\n", "eval ", "sudo ", "find -exec ", "`", '`"', "x", "'"],
)
@pytest.mark.parametrize("repeat_count", [301, 200_001])
@pytest.mark.sample(8)
def test_huge_and_deeply_nested_input_is_not_read_only(unit, repeat_count):
    assert classify_command(unit * repeat_count + "x") != "readOnly"


def test_command_over_the_length_limit_is_mutating():
    assert classify_command("echo " + "a" * 200_000) == "mutating"


def test_a_long_heredoc_is_still_data():
    assert classify_command("cat > clean.sh <<'EOF'\n" + "rm -rf build\n" * 5000 + "EOF") == "mutating"


@SEEDED
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_trailing_invalid_syntax_does_not_lower_the_risk(noise):
    assert classify_command(f"rm -rf build\n{noise}") == "destructive"


@SEEDED
@given(
    st.lists(st.sampled_from([command for command, label in LABELLED_COMMANDS if label == "readOnly"]), max_size=4),
    st.sampled_from(["frobnicate", "rm a", "echo a > b"]),
    st.sampled_from(["{}", "({})", "ls | {}", "ls && {} 2>&1", 'echo "$({})"', "bash -c '{}'", "sudo {}"]),
    st.integers(0, 4),
)
def test_adjacent_read_only_commands_do_not_lower_the_risk(readers, writer, template, position):
    readers.insert(position, template.format(writer))
    assert classify_command("\n".join(readers)) != "readOnly"
