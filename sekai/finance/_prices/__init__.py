"""Where an episode's prices come from: models, feeds and samplers."""
