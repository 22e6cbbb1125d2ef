"""The `launch` command: one small module for each subcommand."""
