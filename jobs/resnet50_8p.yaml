# ResNet-50 on eight ranks, sized to finish in about five minutes on two CPU cores.
#
# The net is the real one. The data is the UCI handwritten digits (E. Alpaydin and C. Kaynak) that
# scikit-learn ships, enlarged to 32x32. A dozen steps show the whole path at work, but are far too few
# for a useful val/top1: on a faster machine add `--set params.steps=300`.
#
# ImageNet: there is no loader for it yet, so this job cannot be pointed at it today. Once there is,
# the job will name a folder laid out as <split>/<class>/*.JPEG and take the model zoo's settings:
#   classes: 1001, image_size: 224, batch_size: 256, epochs: 90, lr: 0.8, warmup_steps: 1250,
#   label_smoothing: 0.1, zero_init_residual: false
name: resnet50_8p
recipe: resnet50
params:
  steps: 12               # 14 make an epoch
  batch_size: 12          # on each rank
  lr: 0.01
  warmup: 3
  lr_init: 0.003
  checkpoint_every: 8
resources: {device: auto, nodes: 1, ranks_per_node: 8}
