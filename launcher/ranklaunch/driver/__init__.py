"""The driver: one asyncio loop that feeds the state machine and carries out its actions. Start at `loop`."""
