"""The machine itself: `setup`, cards, ports, inputs and the scratch folder. Start reading at `host`."""
