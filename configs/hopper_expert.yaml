# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Hopper-v4
dataset: expert
episodes: 200
steps: 1e6
by_script:  # the published settings that differ from the defaults
  edac: {steps: 3e6, critics: 50}
  mcq: {one_sided: true}
  pbrl: {initial_beta: 2, final_beta: 2, beta_decay: 1}
  rorl: {steps: 3e6, initial_penalty: 4, final_penalty: 1}
