# Sensitivity of `repel` to its weight and margin.
scripts: [uarl_td3bc]
configs: [ant_mass]
seeds: [0, 1, 2]
grid:
  online: [false]
  diversity_weight: [0.1, 0.8]
  margin: [2, 8]
  max_stages: [1]
  stand_in: [{}]  # no verdict is needed
out: runs/claims/repel_grid
