# All fifteen tasks, collecting once a stage as the paper does.
scripts: [uarl_awac]
configs: [ant_mass, halfcheetah_mass, hopper_mass, swimmer_mass, walker2d_mass,
  ant_friction, halfcheetah_friction, hopper_friction, swimmer_friction, walker2d_friction,
  ant_noise, halfcheetah_noise, hopper_noise, swimmer_noise, walker2d_noise]
seeds: [0, 1, 2]
grid:
  online: [false]
out: runs/claims/defaults
