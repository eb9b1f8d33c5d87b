# Every method on the falling Hopper data, at one budget.
# Remove `grid` and `script_grids` for the published lengths and sizes.
scripts: [bc, uarl_td3bc, uarl_awac, uarl_cql, iql, doge, mcq, sqog, edac, pbrl, rorl, darl]
configs: [hopper_medium_falling]
seeds: [0, 1, 2]
grid:
  steps: [20000]
  width: [64]
  batch_size: [64]
  eval_every: [5000]
script_grids:
  mcq: {vae_width: [128]}
table: true
out: runs/claims/baselines
