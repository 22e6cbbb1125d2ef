# A narrow CenterFace on two ranks, sized for two CPU cores. It needs scikit-image, whose faces from
# Labeled Faces in the Wild (G. B. Huang et al.) it learns to find among other patches pasted onto photos.
name: centerface_2p
recipe: centerface
params:
  steps: 300
  batch_size: 16          # on each rank
  width: 0.25
  image_size: 64
  validation_size: 128    # the faces are as large, and there are more of them
  lr: 0.01
  warmup: 10
  heat_prior: 0.02        # spares the steps that only learn how rare faces are
  validate_every: 100
  checkpoint_every: 100
  log_every: 50
  sample_images: 2
resources: {device: auto, nodes: 1, ranks_per_node: 2}
