"""Finding a node's Ascend cards and GPUs, and the cards' network addresses."""

from ranklaunch.agent.host.cards.addresses import card_addresses, read_hccn_conf
from ranklaunch.agent.host.cards.ascend import ascend_cards
from ranklaunch.agent.host.cards.gpu import gpu_cards
from ranklaunch.agent.host.cards.meter import CardMeter
from ranklaunch.wire.cards import Card

__all__ = ["Card", "CardMeter", "ascend_cards", "card_addresses", "gpu_cards", "read_hccn_conf"]
