"""A method and weights in, outcomes and an Evaluation out."""
