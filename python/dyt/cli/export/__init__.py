"""`dyt export`: its options, its steps, and the inputs that it traces."""
