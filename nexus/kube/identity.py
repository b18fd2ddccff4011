"""What tells one cluster from another, whatever its address, certificates and tokens."""

from msgspec import Struct


class Identity(Struct, frozen=True, omit_defaults=True):
    """The marks are in order of trust. One that our rights do not let us read is None."""

    system_uid: str | None = None  # Of the namespace kube-system.
    root_uid: str | None = None  # Of the ConfigMap kube-root-ca.crt, which a new CA changes in place.
    authority: str = ""  # A digest of the CA certificate in the kubeconfig, or else of its address.

    @property
    def has_uid(self) -> bool:
        return bool(self.system_uid or self.root_uid)

    def shares_uid_with(self, other: "Identity") -> bool:
        if self.system_uid and other.system_uid:
            return self.system_uid == other.system_uid
        return self.root_uid is not None and self.root_uid == other.root_uid

    def matches(self, found: "Identity") -> bool:
        """Several clusters can have one CA, so that counts only if nothing better was ever known."""
        return self.shares_uid_with(found) if self.has_uid else self.authority == found.authority
