"""Handing a job to Ray Jobs, Slurm or KubeRay, and reaching it afterwards by its handle."""
