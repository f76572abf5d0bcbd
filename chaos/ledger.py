"""The target system: a directory with one symbolic link for each effect.

Making a link is atomic and takes no lock, so a killed or frozen worker can't damage the ledger or hold it up.
"""

import contextlib
import os
from collections import defaultdict

FENCE = "fence"


class Ledger:
    def __init__(self, directory):
        self._directory = directory

    def add(self, key, slot, receipt):
        """False if the slot is fenced. The ledger never deduplicates: a second effect in one slot is kept too."""
        try:
            os.symlink(receipt, f"{self._directory}/{key}.{slot}")
        except FileExistsError:
            return self._read(f"{key}.{slot}") != FENCE and self.add(key, receipt, receipt)
        return True

    def find_or_fence(self, key, slot):
        """The receipt in a slot, or None if there is none and now never will be."""
        with contextlib.suppress(FileExistsError):
            os.symlink(FENCE, f"{self._directory}/{key}.{slot}")
        receipt = self._read(f"{key}.{slot}")
        return None if receipt == FENCE else receipt

    def effects(self):
        """The receipts of each key that has any."""
        effects = defaultdict(list)
        for name in os.listdir(self._directory):
            if (receipt := self._read(name)) != FENCE:
                effects[name.partition(".")[0]].append(receipt)
        return dict(effects)

    def _read(self, name):
        return os.readlink(f"{self._directory}/{name}")
