"""A fake model whose KV is a hash of the prefix, so one misplaced or stale page changes the answer.

With state pages, it keeps a second copy of recent KV in them, and a wrong copy changes the answer too.
"""

from itertools import count

from baton.core.sequence import draw
from baton.core.step import NO_PAGE, Logprobs, StepResult

VOCAB_SIZE = 11
GARBAGE = -1


def kv_after(earlier_kv, token, state=()):
    return hash((*earlier_kv, token, *state))


def pixel_at(tiles, position):
    return next((tile.pixels[0] for tile in tiles if 0 <= position - tile.start < tile.token_count), 0)


def choose(kv, draw_value, history):
    return hash((kv, draw_value, *history)) % VOCAB_SIZE


def score(kv, token):
    return Logprobs(-(hash((kv, token)) % 1000) / 100)


class FakeRunner:
    def __init__(self, page_count, page_size, state_shape=None, state_count=0, is_wrong=lambda: False):
        self.is_wrong = is_wrong  # for a draft model
        self.page_size = page_size
        self.state_shape = state_shape
        self.state_pages = [[GARBAGE] * page_size for _ in range(state_count)]
        self.pages = [[GARBAGE] * page_size for _ in range(page_count)]
        self.last_tokens = []
        self.steps = 0

    def run(self, plan):
        row_kv, self.steps = [], self.steps + 1
        for segment in plan.segments:
            kv = [self.pages[page][slot] for page, slot in self._slots(segment, range(segment.start))]
            positions = range(segment.start, segment.start + len(segment.tokens))
            faults = self._state_faults(segment, kv) if self.state_shape else ()
            for token, (page, slot) in zip(segment.tokens, self._slots(segment, positions), strict=True):
                kv.append(kv_after(kv, self._resolve(token), (*faults, *self._inputs(segment, len(kv)))))
                self.pages[page][slot] = kv[-1]
                row_kv.append(kv[-1])
                if self.state_shape:
                    self._write_state(segment, len(kv) - 1, kv[-1])
        tokens, logprobs = [], []
        for sample_row in plan.sample_rows:
            kv, token = row_kv[sample_row.row], sample_row.given_token
            if token is None:
                token = choose(kv, sample_row.draw, map(self._resolve, sample_row.history))
                token = (token + self.is_wrong()) % VOCAB_SIZE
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
        token = choose(kv[-1], draw_value, tokens if request.sampling.has_penalties else ())
        answer.append((token, score(kv[-1], token) if request.logprobs else None))
        if token in request.stop_token_ids:
            break
        tokens.append(token)
        kv.append(kv_after(kv, token, next(inputs)))
    return answer, scores
