# BRAC without and with the Smooth Bellman Operator.
scripts: [sqog]
configs: [hopper_medium, halfcheetah_medium, walker2d_medium]
seeds: [0, 1, 2]
grid:
  actor: [brac]
  beta: [0, 0.5]
  steps: [40000]
  width: [64]
  batch_size: [64]
  eval_every: [10000]
out: runs/claims/brac
