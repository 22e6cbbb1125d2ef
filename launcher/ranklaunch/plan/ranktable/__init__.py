"""HCCL rank tables: reading, checking and making them, and the card layouts that each chip allows."""

from ranklaunch.plan.ranktable.layout import check_layout, chip_family, layout_allows, needs_addresses
from ranklaunch.plan.ranktable.make import WRITABLE_FORMS, make_table
from ranklaunch.plan.ranktable.model import Device, RankTable, Server
from ranklaunch.plan.ranktable.parse import parse_table

__all__ = [
    "WRITABLE_FORMS",
    "Device",
    "RankTable",
    "Server",
    "check_layout",
    "chip_family",
    "layout_allows",
    "make_table",
    "needs_addresses",
    "parse_table",
]
