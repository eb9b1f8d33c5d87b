# bfloat16 against float32 products.
scripts: [uarl_td3bc]
configs: [halfcheetah_mass, hopper_mass]
seeds: [0, 1, 2]
grid:
  online: [false]
  precision: [bfloat16, float32]
  max_stages: [1]
  stand_in: [{}]  # no verdict is needed
out: runs/claims/precision
