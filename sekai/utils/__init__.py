"""Small tools that know nothing of markets."""
