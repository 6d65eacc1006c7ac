"""How a site judges the coordinator's certificate, and what mends one that it refuses."""

import ssl

# OpenSSL's X509_V_ERR codes.
OUT_OF_DATE = frozenset({9, 10})
UNKNOWN_ISSUER = frozenset({2, 7, 18, 19, 20, 21})
_OTHER_HOST = frozenset({62, 64})
_UNFIT_AUTHORITY = frozenset({24, 32, 79, 86, 89, 92})


def make_site_context(trust: str | None) -> ssl.SSLContext:
    """`trust` is an invite's certificates in PEM, or None for the system's roots."""
    context = ssl.create_default_context(cadata=trust)
    # The certificate in an invite need not be a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def advise(error: ssl.SSLCertVerificationError, host: str) -> str:
    """What the coordinator's operator can do about it."""
    if error.verify_code in OUT_OF_DATE:
        return "Renew the certificate, or its authority's if that is the one out of date."
    if error.verify_code in UNKNOWN_ISSUER:
        return (
            "Give --trust the authority that signed the certificate, and serve any intermediate "
            "certificates after it in its file."
        )
    if error.verify_code in _OTHER_HOST:
        return (
            f"Have the certificate issued with {host} in its subjectAltName, or give --public-url "
            "a host that it names."
        )
    if error.verify_code in _UNFIT_AUTHORITY:
        return (
            "Make the authority's certificate again from the same key and subject, adding "
            "`-addext keyUsage=critical,keyCertSign,cRLSign` to `openssl req -x509`. It also needs "
            "basicConstraints=critical,CA:TRUE and a subjectKeyIdentifier."
        )
    return (
        "Have the certificate issued again with a subjectAltName, authorityKeyIdentifier=keyid and "
        "extendedKeyUsage=serverAuth."
    )
