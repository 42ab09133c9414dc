"""An account that holds weights: its ledger, costs, rewards and slots."""
