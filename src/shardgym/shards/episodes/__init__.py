"""Episodes, as a holder of the shards drives them."""
