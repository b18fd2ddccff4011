import ssl

from tests.support.programs import run


def self_signed(folder):
    """Return the path of a new certificate for 127.0.0.1, and the context of a server that shows it."""
    certificate, key = folder / "certificate", folder / "key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(*request.split(), "-out", certificate, "-keyout", key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return certificate, tls
