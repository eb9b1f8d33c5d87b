# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Swimmer-v4
dataset: medium-expert
episodes: 200
steps: 1e6
by_script:  # the published settings that differ from the defaults
  edac: {steps: 3e6}
  pbrl: {beta_decay: 1}
  rorl: {steps: 3e6}
