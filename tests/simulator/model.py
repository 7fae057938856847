"""A fake model whose KV is a hash of the prefix, so one misplaced or stale page changes the answer.

With state pages, it keeps a second copy of recent KV in them, and a wrong copy changes the answer too.
"""

from functools import partial
from itertools import count

from baton.core.request import MaskedDraft
from baton.core.sequence import draw
from baton.core.step import NO_PAGE, PENDING_MASK, Logprobs, StepResult

VOCAB_SIZE = 11
GARBAGE = -1


def kv_after(earlier_kv, token, state=()):
    return hash((*earlier_kv, token, *state))


def pixel_at(tiles, position):
    return next((tile.pixels[0] for tile in tiles if 0 <= position - tile.start < tile.token_count), 0)


def choose(kv, draw_value, history, allowed=None):
    tokens = [token for token in range(VOCAB_SIZE) if not allowed or allowed[token // 8] >> token % 8 & 1]
    return tokens[hash((kv, draw_value, *history)) % len(tokens)]


def mask_after(output):
    """The fake grammar, which now and then forces a token. None once the output is complete."""
    number = hash(tuple(output))
    if output and number % 23 == 0:
        return None
    return (1 << number % VOCAB_SIZE | (number >> 8) % 2**VOCAB_SIZE * (number % 3 > 0)).to_bytes(2, "little")


class FakeMatcher:
    """Its masks come after a delay, as those of a grammar's process do."""

    def __init__(self, worker):
        self.is_complete = self.is_fast = False
        self._worker, self._output, self._proposal, self._lookahead = worker, [], ([], 0), []
        self._is_current, self._asked = True, None

    def advance(self, token):
        assert self._asked is None
        self._output.append(token)
        self._is_current, self._proposal, self._lookahead = False, ([], 0), []

    def propose(self, drafts, most):
        if not (self._asked or self.is_complete):
            self._proposal, self._is_current = (drafts, most), False

    def poll(self):
        if not (self._is_current or self._asked):
            self._asked, self._delay_s = object(), self._worker.cluster.mask_delay()
            self._worker.clock.after(self._delay_s, partial(self._worker.handle, self._answer, self._asked))
        return self._is_current

    def allowed(self):
        assert self._is_current
        return mask_after(self._output) or b"\xff\xff"

    def lookahead(self):
        return self._lookahead

    def release(self):
        self._asked, self.is_fast = None, False

    def _answer(self, asked):
        if asked is not self._asked:
            return
        self._is_current, self._asked, self.is_fast = True, None, self._delay_s < 0.02
        (drafts, most), output, self._lookahead = self._proposal, self._output[:], []
        self.is_complete = (mask := mask_after(output)) is None
        while mask and len(self._lookahead) < most:
            allowed, index = int.from_bytes(mask, "little"), len(self._lookahead)
            is_forced = allowed.bit_count() == 1
            token = allowed.bit_length() - 1 if is_forced else drafts[index] if index < len(drafts) else VOCAB_SIZE
            output.append(token)
            if mask := allowed >> token & 1 and mask_after(output):
                self._lookahead.append(MaskedDraft(token, mask, is_forced))


def score(kv, token):
    return Logprobs(-(hash((kv, token)) % 1000) / 100)


class FakeRunner:
    def __init__(self, page_count, page_size, state_shape=None, state_count=0, is_wrong=lambda plan: False):
        self.is_wrong = is_wrong  # for a draft model or head
        self.page_size = page_size
        self.state_shape = state_shape
        self.state_pages = [[GARBAGE] * page_size for _ in range(state_count)]
        self.pages = [[GARBAGE] * page_size for _ in range(page_count)]
        self.last_tokens = []
        self.steps = 0

    def run(self, plan, masks=()):
        """A draft head's step is the model's own, but for the state pages."""
        row_kv, self.steps, masks = [], self.steps + 1, iter(masks)
        has_states = self.state_shape and not plan.is_for_draft_head
        for segment in plan.segments:
            kv = [self.pages[page][slot] for page, slot in self._slots(segment, range(segment.start))]
            positions = range(segment.start, segment.start + len(segment.tokens))
            faults = self._state_faults(segment, kv) if has_states else ()
            for token, (page, slot) in zip(segment.tokens, self._slots(segment, positions), strict=True):
                kv.append(kv_after(kv, self._resolve(token), (*faults, *self._inputs(segment, len(kv)))))
                self.pages[page][slot] = kv[-1]
                row_kv.append(kv[-1])
                if has_states:
                    self._write_state(segment, len(kv) - 1, kv[-1])
        tokens, logprobs = [], []
        for sample_row in plan.sample_rows:
            kv, token = row_kv[sample_row.row], sample_row.given_token
            allowed = next(masks) if sample_row.allowed == PENDING_MASK else sample_row.allowed
            if token is None:
                token = choose(kv, sample_row.draw, map(self._resolve, sample_row.history), allowed)
                token = (token + self.is_wrong(plan)) % VOCAB_SIZE
            tokens.append(token)
            logprobs.append(score(kv, token) if sample_row.logprobs else None)
        self.last_tokens = tokens
        return StepResult(tokens, logprobs)

    def _inputs(self, segment, position):
        axes = segment.rotary_positions[3 * (position - segment.start) :][:3] or [position] * 3
        return pixel_at(segment.tiles, position), *axes

    def _state_faults(self, segment, kv):
        positions = range(max(segment.start - self.state_shape.reach_tokens, 0), segment.start)
        places = [self._state_place(segment, position) for position in positions]
        assert all(page != NO_PAGE for page, _ in places)
        return [p for p, (page, slot) in zip(positions, places, strict=True) if self.state_pages[page][slot] != kv[p]]

    def _write_state(self, segment, position, value):
        page, slot = self._state_place(segment, position)
        first_draft = segment.start + len(segment.tokens) - len(segment.draft_state_pages)
        if position >= first_draft:
            page = segment.draft_state_pages[position - first_draft]
        if page != NO_PAGE:
            self.state_pages[page][slot] = value
        else:
            assert self.state_shape.is_recurrent and position < first_draft - 1

    def _state_place(self, segment, position):
        index, slot = divmod(position, self.page_size)
        return segment.state_pages[index], 0 if self.state_shape.is_recurrent else slot

    def _resolve(self, token):
        return token if token >= 0 else self.last_tokens[-1 - token]

    def _slots(self, segment, positions):
        return [(segment.pages[position // self.page_size], position % self.page_size) for position in positions]


def reference_inputs(tiles):
    """Each position's pixel and its M-RoPE position, without end."""
    next_text = 0
    for position in count():
        tile = next((tile for tile in tiles if 0 <= position - tile.start < tile.token_count), None)
        if tile is None or position == tile.start:
            first = next_text
        row, column = divmod(position - tile.start, tile.columns) if tile else (0, 0)
        next_text = max(next_text, first + row + 1, first + column + 1)
        yield pixel_at(tiles, position), first, first + row, first + column


def reference_answer(request):
    """The new tokens with their log probabilities, and the prompt's scores, worked out with no core."""
    tokens, kv, answer = list(request.prompt), [], []
    inputs = reference_inputs(request.tiles)
    for token in tokens:
        kv.append(kv_after(kv, token, next(inputs)))
    first_scored = len(tokens) if request.score_from is None else request.score_from
    scores = [score(kv[position - 1], tokens[position]) for position in range(first_scored, len(tokens))]
    while len(answer) < request.max_new_tokens:
        draw_value = draw(request.seed, request.choice, len(tokens)) if request.sampling.temperature else 0.0
        if (allowed := request.constraint and mask_after(tokens[len(request.prompt) :])) is None and request.constraint:
            break
        token = choose(kv[-1], draw_value, tokens if request.sampling.has_penalties else (), allowed)
        answer.append((token, score(kv[-1], token) if request.logprobs else None))
        if token in request.stop_token_ids:
            break
        tokens.append(token)
        kv.append(kv_after(kv, token, next(inputs)))
    return answer, scores
