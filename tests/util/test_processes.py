"""On macOS, asking for another process's command line can raise more than psutil's own errors."""

import time

import psutil
import pytest

from git_agentsync.adapters.common import processes
from git_agentsync.git.parent import Parent, find_parent_git


@pytest.fixture(autouse=True, params=[OSError, SystemError, psutil.AccessDenied])
def unanswered(request, monkeypatch):
    def refuse(process):
        raise request.param

    monkeypatch.setattr(psutil.Process, "cmdline", refuse)
    monkeypatch.setattr(psutil.Process, "name", refuse)  # it asks for the command line if the name is long


def test_a_hook_goes_on_without_knowing_its_git(monkeypatch):
    monkeypatch.setattr("git_agentsync.git.parent._HAS_PROC", False)
    assert find_parent_git() == Parent()


def test_such_a_process_is_no_agent_at_work(tmp_path):
    assert list(processes.running_script(".*")) == []
    assert list(processes.holders(tmp_path / "agent.db", ["python"], time.time())) == []
    assert not processes.works_in(psutil.Process(), [str(tmp_path)], ["serve"])
