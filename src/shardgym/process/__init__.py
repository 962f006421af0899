"""Child processes that cannot outlive their owner. Standard library only; Linux only."""
