"""Networks from tensors, averaging, and validation scores. Importing this imports no torch."""


class Unscorable(Exception):
    """A model cannot be run as it stands. It keeps its ε and its export.

    `needs` names the columns, and `command` the shell command, that would make it run.
    """

    def __init__(self, reason: str, needs: tuple[str, ...] = (), command: str = "") -> None:
        super().__init__(reason, needs, command)
        self.reason, self.needs, self.command = reason, needs, command

    def __str__(self) -> str:
        return f"{self.reason} Run: {self.command}" if self.command else self.reason
