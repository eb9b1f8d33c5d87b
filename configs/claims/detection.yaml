# Detection after the first stage, with each diversity term.
scripts: [uarl_awac]
configs: [ant_mass, halfcheetah_mass, hopper_mass, swimmer_mass, walker2d_mass,
  ant_friction, halfcheetah_friction, hopper_friction, swimmer_friction, walker2d_friction,
  ant_noise, halfcheetah_noise, hopper_noise, swimmer_noise, walker2d_noise]
seeds: [0, 1, 2]
grid:
  online: [false]
  diversity: [none, paper, repel]
  max_stages: [1]
  stand_in: [{}]  # no verdict is needed
out: runs/claims/detection
