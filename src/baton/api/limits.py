"""The limits on a request. `docs/api.md` has them as a table."""

MAX_CHOICES = 1024  # prompts times samples
MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # stop_token_ids, logit_bias and token_ids_logprob, each
MAX_TOP_LOGPROBS = 128
MAX_PROMPT_LOGPROBS = 2**21  # positions times alternatives, over all choices; a handoff's commit must hold them
MAX_MESSAGES = 16384
MAX_NAME_CHARS = 256
