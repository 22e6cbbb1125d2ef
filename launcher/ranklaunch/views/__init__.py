"""What people read. Views only read the run folder. Start reading at `console`."""
