"""Speculative decoding: a step checks draft tokens after a sequence's last one, and so may give it several tokens.

A draft is accepted only if it equals the token that the model itself draws there. Draws are keyed by position, and
on the cpu backend rows do not depend on their batch. So there, this package decides only how fast an answer comes.
"""
