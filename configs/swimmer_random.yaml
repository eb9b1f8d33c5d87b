# Plain offline RL. The data follows D4RL's recipe but is ours, not D4RL's.
env: Swimmer-v4
dataset: random
episodes: 200
steps: 1e6
by_script:  # the published settings that differ from the defaults
  edac: {steps: 3e6}
  rorl: {steps: 3e6}
