# Return with and without the diversity term. detection.yaml has AWAC.
scripts: [uarl_td3bc, uarl_cql]
configs: [ant_mass, halfcheetah_friction]
seeds: [0, 1, 2]
grid:
  online: [false]
  diversity: [none, repel]
  max_stages: [1]
  stand_in: [{}]  # no verdict is needed
out: runs/claims/diversity_cost
