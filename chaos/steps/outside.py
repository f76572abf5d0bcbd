"""The provider and the mail service. They outlive every fault, and all workers share them.

An entry is a symbolic link, because making one stores its text and tests for a duplicate in one atomic step.
"""

import os
import time
from pathlib import Path


class Outside:
    def __init__(self, directory):
        self._directory = Path(directory)

    def create(self):
        for name in ("charges", "mails"):
            (self._directory / name).mkdir(parents=True)

    def charge(self, key, reference):
        """Charge for the checkout `key`, and return the charge's id. A repeated reference gets the first charge."""
        path, charge = f"{self._directory}/charges/{reference}", os.urandom(4).hex()
        try:
            os.symlink(f"{key} {charge}", path)
        except FileExistsError:
            return os.readlink(path).split()[1]
        return charge

    def send_mail(self, key, attempt, asked):
        """Send a mail, and return its id. `asked` is when the handler came to the step. No mail is ever refused."""
        path, mail = f"{self._directory}/mails/{key}", os.urandom(4).hex()
        entry = f"{key} {mail} {os.getpid()} {attempt} {asked:.3f} {time.monotonic():.3f}"
        try:
            os.symlink(entry, path)
        except FileExistsError:
            os.symlink(entry, f"{path}.{mail}")
        return mail

    def find_mail(self, key, attempt):
        """The id of the checkout's mail, or None. As with a real mail service, looking doesn't stop a late one."""
        began = time.monotonic()
        try:
            return os.readlink(f"{self._directory}/mails/{key}").split()[1]
        except FileNotFoundError:
            self.log("misses", key, attempt, began)
            return None

    def log(self, name, *words):
        with open(self._directory / name, "a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def lines(self, name):
        path = self._directory / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def entries(self, name):
        return [os.readlink(entry.path).split() for entry in os.scandir(self._directory / name)]
