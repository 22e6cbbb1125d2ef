name: "format_1"
workdir: "/srv/example"
recipe: "digits"
params:
  steps: 24
  batch_size: 16
  accumulate: 32
  lr: 0.2
  width: 16
  batch_norm: true
  dropout: 0.1
  checkpoint_every: 6
  validate_every: 6
  log_every: 3
  seed: 1
framework: "mindspore"
cwd: "workdir"
resources:
  device: "cpu"
  ranks_per_node: 2
ascend:
  hccn_conf: "/etc/hccn.conf"
  rank_table: "auto"
  bind_cpus: true
env: {}
inputs: {}
outputs: []
retry:
  max: 0
  node_losses: 0
  without_progress: 5
  backoff: 1.0
timeouts:
  placement: 600.0
  start: "auto"
  step: "auto"
  stop: 30.0
  storage: 300.0
checkpoints:
  keep: 1
  best:
    metric: "val/top1"
    mode: "max"
  ranks: "first"
metrics:
  patterns: []
check_replicas: true
slurm:
  options: []
kubernetes:
  keep_for: 3600.0
