# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Walker2d-v4
dataset: expert
episodes: 200
steps: 1e6
by_script:  # the published settings that differ from the defaults
  edac: {steps: 3e6}
  pbrl: {initial_beta: 2, final_beta: 2, beta_decay: 1}
  rorl: {steps: 3e6, policy_smoothing: 1, initial_penalty: 1, final_penalty: 0.5}
