"""What an integration imports to tell what a client library's error proves about a call."""

from amends.define.frameworks import is_a
from amends.execute.client_errors import http_status, symptom
from amends.execute.evidence import causes, is_refusal, leaves_doubt

__all__ = ["causes", "http_status", "is_a", "is_refusal", "leaves_doubt", "symptom"]
