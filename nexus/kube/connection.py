"""One reading of a kubeconfig: the address, the credential, and the connections that use them."""

import math
import ssl
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.config.kube_config import KubeConfigLoader

from nexus.kube.errors import ClusterError, PluginError
from nexus.kube.exec_plugin import Credential, run_plugin
from nexus.kube.transport import open_pools, proxy_from_environment, tls_context

RENEW_EARLY_SECONDS = 10
# Even a credential that is refused or has expired is kept this long, or each call would run the plugin.
MIN_PLUGIN_GAP_SECONDS = 2


class Kubelet(NamedTuple):
    """A kubelet to call in place of the API server, with the same credentials."""

    url: str
    is_verified: bool


class Connection:
    """A connection to one cluster. Making one may take as long as the kubeconfig's credential plugin does."""

    def __init__(self, kubeconfig: Path | None, kubelet: Kubelet | None) -> None:
        self._source = kubeconfig or "in-cluster credentials"
        # `_load` chooses the proxy. Unless one is given here, the client searches for one at each call.
        self._configuration = Configuration(proxy="")
        self._renew_at, self._kept_until = math.inf, -math.inf
        try:
            self._load(kubeconfig, kubelet)
        except ClusterError:
            raise
        except (config.ConfigException, OSError) as error:
            raise ClusterError(f"cannot load {self._source}: {error}") from None
        except Exception as error:
            # A malformed file can raise any error, and a YAML error quotes the line, which may hold a token.
            raise ClusterError(f"{kubeconfig} is not a kubeconfig ({type(error).__name__})") from None

    @property
    def is_outdated(self) -> bool:
        return time.time() >= max(self._renew_at, self._kept_until)

    def expire(self) -> None:
        self._renew_at = -math.inf

    def authorization(self) -> tuple[str, str] | None:
        """Return the scheme and the token, or None if a certificate is the only credential."""
        try:  # A pod's own token is read again each minute.
            header = self._configuration.get_api_key_with_prefix("BearerToken")
        except (config.ConfigException, OSError) as error:
            raise ClusterError(f"cannot load {self._source}: {error}") from None
        if not header:
            return None
        scheme, _, token = header.partition(" ")
        # The client keeps the line break that ends a token's file, and the error would quote the token.
        token = token.strip()
        if not (token.isascii() and token.isprintable()):
            self.expire()  # The file may be corrected.
            raise ClusterError(f"the token of {self._source} is more than one line of plain text")
        return scheme, token

    def _load(self, kubeconfig: Path | None, kubelet: Kubelet | None) -> None:
        configuration = self._configuration
        if kubeconfig:
            kubeconfig = kubeconfig.expanduser().absolute()
            cluster, plugin = _read(kubeconfig, configuration)
        else:
            config.load_incluster_config(configuration)
            cluster, plugin = {}, None
        authority = Path(configuration.ssl_ca_cert).read_bytes() if configuration.ssl_ca_cert else b""
        self.authority: bytes = authority or configuration.host.encode()
        self.host: str = (kubelet.url if kubelet else configuration.host).rstrip("/")
        tls = tls_context(
            configuration.ssl_ca_cert, verifies=kubelet.is_verified if kubelet else configuration.verify_ssl
        )
        # As for kubectl, a credential in the file goes before a plugin.
        if configuration.cert_file:
            tls.load_cert_chain(configuration.cert_file, configuration.key_file)
        elif kubeconfig and plugin and not configuration.api_key:
            self._adopt(run_plugin(plugin, kubeconfig.parent, cluster, authority), tls)
        proxy = cluster.get("proxy-url") or proxy_from_environment(configuration.host)
        self.pools = open_pools(tls, None if kubelet else configuration.tls_server_name, proxy)

    def _adopt(self, credential: Credential, tls: ssl.SSLContext) -> None:
        self._kept_until = time.time() + MIN_PLUGIN_GAP_SECONDS
        if expiry := credential.expiration_timestamp:
            self._renew_at = expiry.timestamp() - RENEW_EARLY_SECONDS
        if credential.token:
            self._configuration.api_key["BearerToken"] = f"Bearer {credential.token}"
        if credential.client_certificate_data:
            with tempfile.NamedTemporaryFile("w") as file:
                print(credential.client_certificate_data, credential.client_key_data, sep="\n", file=file)
                file.flush()
                try:
                    tls.load_cert_chain(file.name)
                except ssl.SSLError as error:
                    raise PluginError(f"the credential plugin's certificate is unusable: {error}") from None


def _read(kubeconfig: Path, configuration: Configuration) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Fill in the configuration, and return the current context's cluster and credential plugin."""
    document = yaml.safe_load(kubeconfig.read_bytes())
    # The plugins are taken out, so that the client does not run one.
    plugins = {
        each["name"]: (each.get("user") or {}).pop("exec", None) for each in document.get("users") or ()
    }
    loader = KubeConfigLoader(document, config_base_path=str(kubeconfig.parent))
    loader.load_and_set(configuration)
    context = loader.current_context["context"]
    clusters = {each["name"]: each["cluster"] for each in document["clusters"]}
    return clusters[context["cluster"]], plugins.get(context.get("user"))
