"""Estimate a model's parameters from a log, and diagnose the residuals."""
