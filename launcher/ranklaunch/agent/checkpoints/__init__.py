"""Finding the checkpoints that ranks have written (`watch`), and announcing them (`staging`)."""
