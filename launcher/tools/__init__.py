"""The subcommands that rehearse a job or describe a run."""
