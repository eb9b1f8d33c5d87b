# Sensitivity of Eq. 5 to lambda and delta.
scripts: [uarl_td3bc]
configs: [ant_mass]
seeds: [0, 1, 2]
grid:
  online: [false]
  diversity: [paper]
  diversity_weight: [0.01, 0.2]
  delta: [0.001, 0.1]
  max_stages: [1]
  stand_in: [{}]  # no verdict is needed
out: runs/claims/paper_grid
