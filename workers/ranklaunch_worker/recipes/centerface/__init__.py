"""CenterFace: an anchor-free face detector on MobileNetV2, with five landmarks to a face."""
