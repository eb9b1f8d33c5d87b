"""Configs, curricula, stage data, run directories, checkpoints and metrics."""
