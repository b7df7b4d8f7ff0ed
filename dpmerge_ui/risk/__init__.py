"""The Risk page's parts."""
