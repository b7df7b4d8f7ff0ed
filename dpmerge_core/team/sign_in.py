"""Who someone is, from the claims of their ID token, and for how long that holds."""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dpmerge_core.common.errors import InputError
from dpmerge_core.team import roster
from dpmerge_core.team.config import LONGEST_SIGN_IN_HOURS, Config, user_key


class NotAllowed(InputError):
    """The user's sign-in or role does not cover this."""


@dataclass(frozen=True)
class SignIn:
    user: str
    id: str
    ends: float
    is_server_admin: bool

    @classmethod
    def of(cls, claims: Mapping[str, Any], config: Config) -> Self:
        assert config.auth
        claim, hours = config.auth.user_claim, config.auth.session_hours
        if not isinstance(name := claims.get(claim), str) or not name.strip():
            raise NotAllowed(
                f"Your identity provider sent no '{claim}'. Ask whoever runs this server to have "
                "it sent, or to set user_claim."
            )
        if claim == "email" and str(claims.get("email_verified", True)).lower() != "true":
            raise NotAllowed("Your identity provider has not verified your email address.")
        ends = claims.get("iat", 0) + 3600 * hours if hours else claims.get("exp", 0)
        # The claims hold a nonce, so no two sign-ins have the same.
        digest = hashlib.sha256(json.dumps(claims, sort_keys=True).encode()).hexdigest()
        return cls(user := user_key(name), digest, ends, user in map(user_key, config.admins))

    @property
    def holds(self) -> bool:
        return time.time() < self.ends and self.id not in roster.read().signed_out

    def end(self) -> None:
        """A copy of the cookie would still decode, so the server has to remember."""
        with roster.changing() as found:
            stale = time.time() - 2 * 3600 * LONGEST_SIGN_IN_HOURS
            for old in [one for one, when in found.signed_out.items() if when < stale]:
                del found.signed_out[old]
            found.signed_out[self.id] = time.time()
