"""The job spec: its model, and reading it from YAML with overrides. Start reading at `model`."""
