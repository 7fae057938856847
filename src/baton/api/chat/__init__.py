"""Chat in no API's terms. Each dialect converts its request to a `Conversation`, and the answer's events back."""
