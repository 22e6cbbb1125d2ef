# ResNet-50 on eight ranks, sized to finish within six minutes on two CPU cores.
#
# The net is the real one. The data is the UCI handwritten digits (E. Alpaydin and C. Kaynak) that
# scikit-learn ships, enlarged to 32x32. In so few steps, Adam on unshifted images lowers the loss much
# further than momentum does. On a faster machine add `--set params.steps=300`.
#
# To point it at ImageNet, or any folder that holds train/CLASS/*.JPEG and val/CLASS/*.JPEG, add
#   --set params.data=/data/imagenet --set params.augment=true
# The images are then 224x224 and the folders decide the classes. That is 30 steps too, and then all of
# val/ (or `--set params.validation_samples=1000`). resnet50_imagenet_8p.yaml has the settings for a full run.
name: resnet50_8p
recipe: resnet50
params:
  steps: 30               # 14 make an epoch
  batch_size: 12          # on each rank
  optimizer: adam
  lr: 0.001
  warmup: 3
  augment: false
  checkpoint_every: 1 epoch
  log_every: 5
resources: {device: auto, nodes: 1, ranks_per_node: 8}
