"""An actor whose module looks for GPUs as it is imported."""

import os

AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES")


class Judge:
    def seen(self, handle):
        return AT_IMPORT, os.environ.get("CUDA_VISIBLE_DEVICES")
