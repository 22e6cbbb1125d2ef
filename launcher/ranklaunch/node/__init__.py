"""What runs on a node. It needs only the standard library and the psutil that Ray bundles."""
