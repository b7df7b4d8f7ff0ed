"""The Merge page's live parts. A drag talks to a route, since a rerun would take too long."""
