"""One published method a file. g is a minibatch gradient, w is shared and v is private."""
