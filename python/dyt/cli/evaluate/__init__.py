"""`dyt eval`: its options and printing, and the labelled examples that it scores."""
