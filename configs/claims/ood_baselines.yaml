# Figure 20 of the UARL paper: detection by stage, on Ant mass 1, 5 and 10.
# Remove `width` and `batch_size` for the published sizes.
scripts: [uarl_awac, edac, pbrl, darl, rorl]
configs: [ant_mass]
seeds: [0, 1, 2]
grid:
  online: [false]
  max_stages: [3]
  stand_in: [{}]  # no verdict is needed
  width: [64]
  batch_size: [64]
  eval_every: [5000]
script_grids:
  uarl_awac: {diversity: [repel, paper, none]}
out: runs/claims/ood_baselines
