# ResNet-50 on eight ranks, sized to finish in about five minutes on two CPU cores.
#
# The net is the real one. The data is the UCI handwritten digits (E. Alpaydin and C. Kaynak) that
# scikit-learn ships, enlarged to 32x32. A dozen steps show the whole path at work, but are far too few
# for a useful val/top1: on a faster machine add `--set params.steps=300`.
#
# To point it at ImageNet, or any folder that holds train/CLASS/*.JPEG and val/CLASS/*.JPEG, add
#   --set params.data=/data/imagenet
# The images are then 224x224 and the folders decide the classes. That is a dozen steps too, and then all of
# val/ (or `--set params.validation_samples=1000`). resnet50_imagenet_8p.yaml has the settings for a full run.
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
