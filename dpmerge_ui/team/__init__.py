"""What only a team's server has: sign-in, the guard, and the Projects page."""
