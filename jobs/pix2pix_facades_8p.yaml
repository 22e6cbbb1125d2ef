# Pix2Pix on facades with the model zoo's settings. docs/recipes/pix2pix.md describes the data's layout.
name: pix2pix_facades_8p
recipe: pix2pix
inputs: {data: /data/facades}   # or maps, which has the same layout
params:
  data: "${inputs.data}"
  epochs: 200
  batch_size: 1           # on each rank
  lr: 2e-4
  schedule: hold_linear
  hold_epochs: 100
  decay_epochs: 100
  pad_mode: zeros         # the zoo's GPU runs use reflect
  validate_every: 10 epochs
  checkpoint_every: 10 epochs
  sample_images: 4
  images_every: 1 epoch
checkpoints:
  best: {metric: val/l1, mode: min}   # L1 favours blur: look at the last checkpoint's images too
resources: {device: auto, nodes: 1, ranks_per_node: 8}
