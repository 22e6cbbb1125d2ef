# ResNet-50 on CIFAR-10, enlarged to 224x224, with the MindSpore model zoo's settings for eight cards.
# The zoo reports a top-1 of 91.4%, which has not been reproduced here.
#
# On fewer cards, keep the global batch of 256. For one:
#   --set resources.ranks_per_node=1 --set params.accumulate=8
name: resnet50_cifar10_8p
recipe: resnet50
inputs: {data: /data/cifar10}     # data_batch_1.bin to data_batch_5.bin, and test_batch.bin
params:
  data: "${inputs.data}"
  dataset: cifar10
  conv_init: xavier_uniform
  dense_init: truncated_normal
  zero_init_residual: false
  epochs: 90
  batch_size: 32          # on each rank
  lr: 0.1
  schedule: poly
  warmup: 5 epochs
  lr_init: 0.01
  amp: O3                 # the zoo's "O2" has BatchNorm in float16 too
  loss_scale: 1024
  fusion: [85, 160]
  validate_every: 5 epochs
  checkpoint_every: 5 epochs
checkpoints: {best: {metric: val/top1}}
resources: {device: auto, nodes: 1, ranks_per_node: 8}
