"""What ranks print: masked, read for metrics, and kept in the `spool` until the driver takes it."""
