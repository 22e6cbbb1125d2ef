"""What people read. Views only read the run folder."""
