# Table 5 of the UARL paper, at a laptop's budget.
env: Hopper-v4
ladder:
  mass: [1, 1.15, 1.3, 1.45]
stand_in:  # simulated when there is no --target
  mass: 1.225
episodes: 50
finetune_steps: 5000
