"""Pure planning: from the spec and the nodes to devices, tables and variables. Start reading at `binding`."""
