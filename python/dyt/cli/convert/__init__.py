"""`dyt convert`: its options, its steps, and the checkpoints from which it resumes."""
