"""`dyt.convert_pretrained` and `dyt convert`: from a model's name to a finished folder."""
