# CenterFace on WIDER FACE with the model zoo's settings. docs/recipes/centerface.md has the data's layout.
name: centerface_widerface_8p
recipe: centerface
inputs:
  data: /data/widerface
  backbone: /data/mobilenet_v2.ckpt   # the zoo's ImageNet weights, from which the published runs start
params:
  data: "${inputs.data}"
  pretrained: "${inputs.backbone}"
  epochs: 140
  batch_size: 8           # on each rank
  optimizer: adam
  lr: 4e-3
  schedule: multistep
  milestones: [90, 120]
  gamma: 0.1
  weight_decay: 0
  loss_scale: 1024        # with amp, add loss_scale_window: the first gradients overflow at this scale
  iou: 0.5                # the benchmark's; the zoo's figures are at 0.4
  validate_every: 10 epochs
  checkpoint_every: 1 epoch
  sample_images: 4
checkpoints: {best: {metric: val/ap_hard, mode: max}}
resources: {device: auto, nodes: 1, ranks_per_node: 8}
