"""The agent's side: the command line, the elastic agent, recovery and reports."""

SUBCOMMANDS = ("checkpoints", "export", "report", "drill", "save", "exec")
