"""Makes the certificate of a private catalog. Nodes trust it only because the remote has it."""

from datetime import UTC, datetime


def new_certificate(name: str) -> tuple[str, bytes]:
    """Return a self-signed certificate and its key, as PEM. It is valid whatever a node's clock says."""
    from cryptography import x509  # Slow to import, and often not needed.
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    start, end = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), x509.random_serial_number(), start, end
    )
    return (
        builder.sign(key, SHA256()).public_bytes(Encoding.PEM).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )
