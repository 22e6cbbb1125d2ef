# ResNet-50 on ImageNet with the MindSpore model zoo's settings for eight cards. The zoo reports a top-1 of
# 76.7%, which has not been reproduced here. docs/recipes/resnet50.md has the shorter run with LARS.
#
# On fewer cards, keep the global batch of 2048. For two:
#   --set resources.ranks_per_node=2 --set params.accumulate=4
name: resnet50_imagenet_8p
recipe: resnet50
inputs: {data: /data/imagenet}    # train/CLASS/*.JPEG and val/CLASS/*.JPEG
params:
  data: "${inputs.data}"
  classes: 1001           # the zoo's head, so that its checkpoints fit; no image has the last label
  label_smoothing: 0.1
  conv_init: xavier_uniform
  dense_init: truncated_normal
  zero_init_residual: false
  epochs: 90
  batch_size: 256         # on each rank
  lr: 0.8
  schedule: linear
  warmup: 2 epochs
  amp: O3                 # the zoo's "O2" has BatchNorm in float16 too
  loss_scale: 1024
  fusion: [85, 160]
  reader_threads: 12
  validate_every: 1 epoch
  checkpoint_every: 1 epoch
checkpoints: {best: {metric: val/top1}}
resources: {device: auto, nodes: 1, ranks_per_node: 8}
