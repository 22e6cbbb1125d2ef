# MiDaS on ReDWeb with the model zoo's settings, for eight cards. docs/recipes/midas.md has the layouts.
# To do without a validation set, remove its input and its parameter.
name: midas_redweb_8p
recipe: midas
inputs:
  data: /data/redweb                        # mixdata.json and ReDWeb_V1
  encoder: /data/midas_resnext_101_WSL.ckpt
  kitti: /data/kitti
  sintel: /data/sintel
  tum: /data/tum
params:
  data: "${inputs.data}"
  pretrained: "${inputs.encoder}"
  kitti: "${inputs.kitti}"
  sintel: "${inputs.sintel}"
  tum: "${inputs.tum}"
  epochs: 400
  batch_size: 8           # on each rank
  lr: 1e-4
  groups: [{match: backbone, lr: 1e-5}]
  # The zoo's optional decay is instead:
  #   schedule: poly, power: 0.5, lr_end: 1e-7, groups: [{match: backbone, lr: 1e-5, lr_end: 1e-8}]
  validate_every: 20 epochs
  checkpoint_every: 10 epochs
  log_every: 1 epoch
  sample_images: 2
checkpoints:
  best: {metric: val/kitti/bad_pixels, mode: min}
resources: {device: auto, nodes: 1, ranks_per_node: 8}
