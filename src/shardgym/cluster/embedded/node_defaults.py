"""The settings of each Ray node that we start, unless the user's environment has its own."""

# Ray's default of a second keeps up to a gigabyte of finished rows in its object store, and so in the driver's RSS.
NODE_DEFAULTS = {"RAY_free_objects_period_milliseconds": "100"}
