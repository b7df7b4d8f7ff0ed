"""What every layer needs: errors, rounding for display, limits, progress and the state folder."""
