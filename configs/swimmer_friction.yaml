# Table 5 of the UARL paper, at a laptop's budget.
env: Swimmer-v4
ladder:
  friction: [1, 5, 10, 15]  # viscosity 0.1, 0.5, 1, 1.5 over the stock value
stand_in:  # simulated when there is no --target
  friction: 7.5
episodes: 50
finetune_steps: 5000
