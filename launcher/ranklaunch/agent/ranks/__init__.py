"""Starting a rank's processes, following them and ending them. Start reading at `supervisor`."""
