"""`verify` checks a hash-chained log. The name is public."""

from unalike.deploy.https.audit_log import verify

__all__ = ["verify"]
