"""The limits on a request. `docs/security.md` has them as a table, which a test compares with these."""

# The body. The limits on JSON keep the event loop from parsing for more than about 100 ms at a time.
MAX_BODY_BYTES = 32 * 2**20
MAX_BODY_FIELDS = 1024
MAX_JSON_DEPTH = 128
MAX_JSON_NODES = 2**18  # strings, lists and objects, the names of fields included
MAX_JSON_VALUES = 2**22  # numbers too
MAX_OTHER_VALUES = 2**19  # outside lists of token ids and input_embeds, which are parsed in slices
MAX_ROUTED_FIELD_BYTES = 2**21  # of a field that the router parses; more than any valid value
MAX_NAME_CHARS = 256

# Slow clients.
MAX_SILENCE_SECONDS = 30  # of a client that has not sent all of its request
MAX_UNREAD_SECONDS = 60  # in which a client reads none of its reply

# Prompts and sampling.
MAX_TEXT_CHARS = 2**23  # over all prompts
MAX_TOKEN_IDS = 2**21  # over all prompts
MAX_CHOICES = 1024  # prompts times samples
MAX_SAMPLES = 128
MAX_CHOICE_TOKENS = 2**24  # prompt tokens over all choices, each of which has a copy of its own
MAX_ECHO_CHARS = 2**26  # over all choices
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # stop_token_ids, logit_bias and token_ids_logprob, each

# Log probabilities and hidden states. PROMPT_LOGPROBS and HIDDEN_VALUES keep a handoff's commit within one message.
MAX_TOP_LOGPROBS = 128
MAX_PROMPT_LOGPROBS = 2**21  # prompt positions times alternatives, over all choices
MAX_ANSWER_LOGPROBS = 2**22  # tokens times alternatives
MAX_HIDDEN_VALUES = 2**23  # prompt positions times the hidden size, over all choices
MAX_ANSWER_HIDDEN_VALUES = 2**24  # tokens times the hidden size
MAX_POOLED_VALUES = 2**26  # positions times the hidden size, in each prompt of mean pooling

# Chats.
MAX_MESSAGES = 16384
MAX_TOOLS = 256
MAX_TOOL_CALLS = 4096  # over a chat's messages
MAX_MCP_CALLS = 16  # that a router makes for one response
MAX_MCP_CALL_SECONDS = 120
MAX_MCP_OUTPUT_CHARS = 2**20
MAX_CHAT_VALUES = 2**17
MAX_RENDER_SECONDS = 5  # of processor time

# Images.
MAX_IMAGES = 32  # different ones, over all prompts
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**26
MAX_IMAGE_SIDE_PIXELS = 2**14  # the filter that scales an image grows with its side
MAX_IMAGE_FETCH_SECONDS = 10
MAX_IMAGE_SECONDS = 20  # to decode and cut one
MAX_IMAGE_MEMORY_BYTES = 3 * 2**29

# Grammars.
MAX_GRAMMAR_CHARS = 2**18
MAX_GRAMMAR_SECONDS = 5
MAX_GRAMMAR_WAIT_SECONDS = 15  # behind other grammars, for its turn to compile
MAX_MASK_SECONDS = 1
MAX_GRAMMAR_MEMORY_BYTES = 2**30  # in each process

# Sessions and stored responses.
MAX_SESSION_TURNS = 256
MAX_SESSION_TOKENS = 2**18  # over the turns that a session keeps
MAX_STORED_RESPONSE_BYTES = 2**28  # for each API key; a response counts with its whole conversation
