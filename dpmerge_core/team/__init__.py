"""A team's server: its settings, its projects, and what each role may do."""
