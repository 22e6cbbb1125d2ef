"""What the driver, the agents and the ranks' actors say to each other. Start reading at `messages`."""
