# How long a step of ResNet-50 takes, on generated noise of 3x224x224, so that no disk or decoder is timed.
#
# The metric batch_cost is a step's time in seconds, and ips the images a second on each rank. Every 20 steps
# rank 0 logs their means; the first such line includes compiling.
#
#   mixed precision:  --set params.amp=O2 --set params.loss_scale=1024
#   with all-reduce:  --set resources.ranks_per_node=8
#   on a CPU:         --set params.steps=5 --set params.log_every=1
name: resnet50_benchmark
recipe: resnet50
params:
  dataset: synthetic
  classes: 1001
  steps: 500
  batch_size: 32          # on each rank
  reader_threads: 0       # the images are in memory
  log_every: 20
  checkpoint_every: 0
resources: {device: auto, nodes: 1, ranks_per_node: 1}
