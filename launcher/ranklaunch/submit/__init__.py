"""Handing a job to Ray Jobs, Slurm or KubeRay, and reaching it by its handle. Start reading at `order`."""
