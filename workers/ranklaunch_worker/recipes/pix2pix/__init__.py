"""Pix2Pix: a U-Net learns to turn one picture into another, against a PatchGAN."""
