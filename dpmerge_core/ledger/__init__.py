"""What was released from each dataset, and how much of its budget is left."""
