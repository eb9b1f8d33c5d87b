"""Named parameters, batched simulation, policies, rollouts and dataset recipes."""
