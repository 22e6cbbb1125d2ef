"""Pure planning: from the spec and what the nodes report to devices, tables and environments."""
