"""An argument that would make a huge text is refused before the text is made."""

import tracemalloc

import jinja2
import pytest

from baton.text import sandbox

pytestmark = pytest.mark.fast

GROWING = [
    "text | center(n)",
    "text | indent(width=n)",
    "text | indent(text, blank=true)",
    "text | replace('a', text)",
    "text | map('upper') | join(text)",
    "'%*s' | format(n, 'a')",
    "('%' ~ n ~ 's') % 'a'",
    "'%*s' % (n, 'a')",
    "'{:>{width}}'.format('a', width=n)",
    "('{:' ~ n ~ '}').format('a')",
    "text.ljust(n, '-')",
    "text.zfill(n)",
    "'\t'.expandtabs(n)",
    "text.replace('', text)",
    "text.join(text | map('upper'))",
    "text * n",
]


def in_loop(expression):
    return "{% for _ in [0] %}{% set kept = 1 %}{{ " + expression + " }}{% endfor %}"


def bounded(expression):
    environment = sandbox.BoundedEnvironment()
    return environment.from_tree(environment.parse(in_loop(expression)))


@pytest.mark.parametrize("expression", GROWING)
def test_huge_results_are_never_made(expression):
    template = bounded(expression)
    tracemalloc.start()
    try:
        with pytest.raises(sandbox.OverBudget):
            template.render({sandbox.BUDGET: sandbox.RenderBudget()}, text="a\n" * 5000, n=10**8)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("expression", [*GROWING, "n % 4", "'%d' % 10**9", "'{}'.format(10**9)", "missing | join"])
def test_ordinary_results_are_jinjas(expression):
    variables = {"text": "a\nb", "n": 7, sandbox.BUDGET: sandbox.RenderBudget()}
    assert bounded(expression).render(variables) == jinja2.Template(in_loop(expression)).render(variables)
