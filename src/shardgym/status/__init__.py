"""What a live job tells of itself, through the cluster, and how `shardgym status` reads that."""
