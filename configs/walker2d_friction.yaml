# Table 5 of the UARL paper, at a laptop's budget.
env: Walker2d-v4
ladder:
  friction: [1, 2.222, 3.333, 4.444]  # 0.9, 2, 3, 4 over the stock value
stand_in:  # simulated when there is no --target
  friction: 2.777
episodes: 50
finetune_steps: 5000
