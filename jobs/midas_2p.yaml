# A narrow MiDaS on two ranks. It learns depth from crops of the Middlebury 2014 motorcycle
# (D. Scharstein et al.) that scikit-image ships, and is scored on a strip that no crop touches.
name: midas_2p
recipe: midas
params:
  width: 4                # full size: 64, with blocks [3, 4, 23, 3]
  blocks: [1, 1, 1, 1]
  image_size: 64
  steps: 200
  batch_size: 4           # on each rank
  lr: 3e-3
  schedule: cosine
  warmup: 10
  reader_threads: 0       # the photo is in memory
  log_every: 50
  validate_every: 100
  checkpoint_every: 100
  sample_images: 4
resources: {device: auto, nodes: 1, ranks_per_node: 2}
