"""ResNet-50 v1.5, with the parameter names of the MindSpore model zoo."""
