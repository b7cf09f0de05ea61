"""Takes the norms out of a trained pre-norm model, by carrying each token's scale in the stream."""
