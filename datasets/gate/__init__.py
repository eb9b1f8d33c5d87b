"""The deploy-or-hold verdict, for any policy. It imports no torch and trains nothing."""
