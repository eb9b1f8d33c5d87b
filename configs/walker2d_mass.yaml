# Table 5 of the UARL paper, at a laptop's budget.
env: Walker2d-v4
ladder:
  mass: [1, 1.1, 1.2, 1.3]
stand_in:  # simulated when there is no --target
  mass: 1.15
episodes: 50
finetune_steps: 5000
