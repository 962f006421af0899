"""Episodes, as a worker hosts them."""
