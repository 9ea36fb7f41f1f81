"""Kilo is built on OpenCode, and keeps OpenCode's tables in `kilo.db`."""

from git_agentsync.adapters.opencode import OpenCode, OpenCodeDialect


class KiloDialect(OpenCodeDialect):
    label = "Kilo"
    program = "kilo"
    former_names = ("kilocode", "opencode")
    default_agent = "code"
    compares_ids = True


class Kilo(OpenCode):
    dialect_class = KiloDialect
    label = dialect_class.label
    variables = ("XDG_DATA_HOME", "KILO_DB")
    tried = OpenCode.tried._replace(version="7.7.9")
