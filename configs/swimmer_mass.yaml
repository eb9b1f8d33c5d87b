# Table 5 of the UARL paper, at a laptop's budget.
env: Swimmer-v4
ladder:
  mass: [1, 5, 10, 15]
stand_in:  # simulated when there is no --target
  mass: 7.5
episodes: 50
finetune_steps: 5000
