"""Price files: a source gives sheets, each sheet gives a panel, and the panels are joined on time."""
