"""What an integration imports to tell what a client library's error proves about a call."""

from amends.definition.client_errors import http_status, is_a, symptom
from amends.definition.evidence import causes, is_refusal, leaves_doubt

__all__ = ["causes", "http_status", "is_a", "is_refusal", "leaves_doubt", "symptom"]
