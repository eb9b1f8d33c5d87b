# One trained policy and its critics for each task, for scripts/benchmark_gate.py.
scripts: [uarl_td3bc]
configs: [ant_mass, halfcheetah_mass, hopper_mass, swimmer_mass, walker2d_mass]
grid:
  online: [false]
  max_stages: [3]
  stand_in: [{}]  # no verdict is needed
out: runs/claims/gate
