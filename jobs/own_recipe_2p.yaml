# A recipe of your own, as module:Class from the workdir. It takes every parameter in docs/recipes/index.md,
# and those that own_recipe/denoiser.py adds.
name: own_recipe_2p
workdir: own_recipe
recipe: denoiser:Denoiser
params:
  epochs: 20
  optimizer: adam
  lr: 0.01
  noise: 0.3              # so the noisy input itself scores a val/mse of 0.09
  checkpoint_every: 5 epochs
  validate_every: 5 epochs
resources: {device: auto, nodes: 1, ranks_per_node: 2}
checkpoints: {best: {metric: val/mse, mode: min}}
