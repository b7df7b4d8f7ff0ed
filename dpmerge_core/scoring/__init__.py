"""Networks from tensors, averaging, and validation scores. Importing this imports no torch."""


class Unscorable(Exception):
    """A model cannot be run as it stands. It keeps its ε and its export.

    `needs` names the columns, and `command` the shell command, that would make it run. `offers`
    has answers for the first column, by what a page calls them, the likeliest first.
    """

    def __init__(
        self,
        reason: str,
        needs: tuple[str, ...] = (),
        command: str = "",
        offers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(reason, needs, command, offers)
        self.reason, self.needs, self.command, self.offers = reason, needs, command, offers or {}

    def __str__(self) -> str:
        return f"{self.reason} Run: {self.command}" if self.command else self.reason
