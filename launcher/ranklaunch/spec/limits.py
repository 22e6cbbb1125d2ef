"""How large a job's description may be. docs/reference/limits.md lists these."""

MAX_SPEC_BYTES = 4 << 20
# Aliases can make a small file stand for a huge one, so these three count what they expand to.
MAX_VALUES = 100_000
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_ARGUMENT_BYTES = 131_000  # Linux starts no program with an argument or a variable of 128 KiB
MAX_PATTERNS = 100
MAX_RANKS = 65_536
