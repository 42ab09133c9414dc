"""Checking the parameters of markets and models. Those that differ between envs are called *varied*."""
