"""A name that earlier releases had."""
