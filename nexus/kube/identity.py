"""What tells one cluster from another, whatever its address, certificates and tokens."""

from msgspec import Struct


class Identity(Struct, frozen=True, omit_defaults=True):
    """A cluster's identifiers, in order of trust.

    An identifier that our rights do not let us read is None.
    """

    system_uid: str | None = None  # This is the UID of the namespace kube-system.
    # This is the UID of the ConfigMap kube-root-ca.crt, which a new CA changes in place.
    root_uid: str | None = None
    authority: str = ""  # This is a digest of the kubeconfig's CA certificate, or else of its address.

    @property
    def has_uid(self) -> bool:
        return bool(self.system_uid or self.root_uid)

    def shares_uid_with(self, other: "Identity") -> bool:
        if self.system_uid and other.system_uid:
            return self.system_uid == other.system_uid
        return self.root_uid is not None and self.root_uid == other.root_uid

    def matches(self, found: "Identity") -> bool:
        """Return whether both are one cluster.

        Several clusters can share a CA, so the CA counts only if no UID was ever known.
        """
        return self.shares_uid_with(found) if self.has_uid else self.authority == found.authority
