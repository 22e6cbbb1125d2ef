"""Finding a node's Ascend cards and GPUs, and the cards' network addresses."""

from ranklaunch.node.cards.addresses import card_addresses, read_hccn_conf
from ranklaunch.node.cards.ascend import ascend_cards
from ranklaunch.node.cards.card import Card
from ranklaunch.node.cards.gpu import gpu_cards
from ranklaunch.node.cards.meter import CardMeter

__all__ = ["Card", "CardMeter", "ascend_cards", "card_addresses", "gpu_cards", "read_hccn_conf"]
