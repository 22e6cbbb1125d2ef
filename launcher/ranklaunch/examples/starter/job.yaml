# A small script of your own on two ranks. Start it with `launch job.yaml`, and rehearse a fault
# with `launch drill job.yaml`.
name: starter
run: python train.py --steps ${params.steps} --lr ${params.lr}
params:                   # change one for a run with --set params.lr=0.05
  steps: 200
  lr: 0.1
resources:
  device: auto            # Ascend cards, else GPUs, else the CPU
  ranks_per_node: 2
checkpoints:
  every: auto             # the launcher saves the training, and after a fault it goes on exactly
retry:
  max: 3
# setup: source /usr/local/Ascend/ascend-toolkit/set_env.sh
