"""The `launch` command: one small module for each subcommand. Start reading at `main`."""
