"""Everything that touches Ray. Start reading at `interface`."""
