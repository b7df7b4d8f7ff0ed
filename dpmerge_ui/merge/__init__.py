"""The Merge page's parts."""
