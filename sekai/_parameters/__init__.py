"""Parameters that differ between the envs of a batch. They are called *varied* here."""
