# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Walker2d-v4
dataset: medium
episodes: 200
steps: 1e6
by_script:  # the published settings that differ from the defaults
  edac: {steps: 3e6}
  rorl: {steps: 3e6, smoothing_radius: 0.01, policy_smoothing: 1, ood_weight: 0.1, initial_penalty: 1, penalty_decrement: 5e-7}
