# A small Pix2Pix on two ranks learns to colour grey tiles of four photos that scikit-image ships
# (by NASA, SpaceX, R. Michetti and S. van der Walt). docs/recipes/pix2pix.md has the results.
name: pix2pix_2p
recipe: pix2pix
params:
  epochs: 40              # 400 steps
  batch_size: 8           # on each rank
  lr: 3e-3
  width: 12
  depth: 5
  image_size: 32
  validation_statistics: running   # it trains on batches, not on single samples
  validation_batch_size: 20
  validate_every: 10 epochs
  checkpoint_every: 10 epochs
  sample_images: 40       # every held-out tile
checkpoints:
  best: {metric: val/l1, mode: min}
resources: {device: auto, nodes: 1, ranks_per_node: 2}
