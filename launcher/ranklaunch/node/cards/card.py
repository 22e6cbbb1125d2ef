from ranklaunch.wire.cards import bare_card as bare_card
