"""Speculative decoding: a step checks draft tokens after a sequence's last one, and so may give it several tokens.

A draft is accepted only if it equals the token that the model itself draws there. Rows do not depend on their batch,
and draws are keyed by position, so nothing in this package can change an answer. It only decides how fast one comes.
"""
