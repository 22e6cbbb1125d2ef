# The quick start: a small net on two ranks, trained on the UCI handwritten digits
# (E. Alpaydin and C. Kaynak) that scikit-learn ships. docs/recipes/index.md lists every parameter.
name: digits_2p
recipe: digits
params:
  epochs: 20              # 440 steps; `--set params.steps=N` overrides it
  batch_size: 32          # on each rank
  lr: 0.2
  width: 128
  dropout: 0.2
  checkpoint_every: 110
  validate_every: 110
resources: {device: auto, nodes: 1, ranks_per_node: 2}
