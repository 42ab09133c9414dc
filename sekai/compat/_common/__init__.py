"""What the bridges for NumPy envs share."""
