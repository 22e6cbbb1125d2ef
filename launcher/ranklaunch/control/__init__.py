"""Pure decisions: events go in, actions come out, and the clock is an argument.

Start reading at `machine`.
"""
