"""From a file or a mapping to a frozen plan. Nothing here touches Ray."""
