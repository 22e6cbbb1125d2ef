"""Seeded, odd input for our parsers."""

from hypothesis import settings
from hypothesis import strategies as st

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=50)
ODD = [
    "\n",
    " ",
    "\t",
    "\0",
    "é",
    "²",
    "٣",
    "\u2028",
    "\ufeff",
    "\x85",
    "9" * 5000,
    "-1",
    "0",
    "1e999",
    "nan",
]


def soup(words):
    return st.lists(st.sampled_from([*words, *ODD]), max_size=12).map("".join)


@st.composite
def damaged(draw, text, words):
    """Random text seldom gets past a parser's first check; a valid one with a few slips does."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = (
            text[:start] + draw(st.sampled_from(["", *words, *ODD])) + text[start + draw(st.integers(0, 4)) :]
        )
    return text
