"""The limits on the log probabilities and hidden states of one call's answers."""

from baton import limits
from baton.core.step import LogprobOptions


class AnswerBudget:
    """Shared by a call's choices. It is charged token by token, since an answer's length is not known in advance."""

    def __init__(self, hidden_size: int) -> None:
        self._hidden_size = hidden_size
        self._logprobs = 0
        self._hidden_values = 0

    def charge(self, options: LogprobOptions, token_count: int) -> str | None:
        """Count the values of this many tokens. Returns the error's message once a limit is passed."""
        self._logprobs += token_count * options.logprobs_per_token
        self._hidden_values += token_count * self._hidden_size * options.hidden_state
        if self._logprobs > limits.MAX_ANSWER_LOGPROBS:
            return (
                f"logprobs of the answers come to more than the limit of {limits.MAX_ANSWER_LOGPROBS} values; "
                "ask for fewer choices, tokens or alternatives"
            )
        if self._hidden_values > limits.MAX_ANSWER_HIDDEN_VALUES:
            return (
                f"hidden states of the answers are over the limit of {limits.MAX_ANSWER_HIDDEN_VALUES} values; "
                "ask for fewer choices or tokens"
            )
        return None
