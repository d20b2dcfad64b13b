"""English: the stem of a word, and the words that only make a question."""

import functools
import warnings
from collections.abc import Callable

_ASKING = """a about after all also an and any are as at be been before being both but by can could did do does
during for from had has have he her hers him his how i if in into is it its many me much my of on or our she should
so some than that the their them then there these they this those to us was we were what when where which who whom
whose why will with would you your"""

# A question has "did she buy" where its answer has "bought". Forms that are often nouns, like "bit", are left out.
_IRREGULAR = """become became, begin began begun, blow blew blown, break broke broken, bring brought, build built,
buy bought, catch caught, child children, choose chose chosen, come came, deal dealt, dig dug, draw drew drawn,
drink drank drunk, drive drove driven, eat ate eaten, fall fell fallen, feed fed, feel felt, fight fought, find found,
fly flew flown, forget forgot forgotten, freeze froze frozen, get got gotten, give gave given, go went gone goes,
grow grew grown, hang hung, hear heard, hide hid hidden, hold held, keep kept, know knew known, learn learnt,
lend lent, lose lost, make made, man men, mean meant, meet met, mouse mice, pay paid, ride rode ridden, run ran,
say said, see saw seen, seek sought, sell sold, send sent, shake shook shaken, show shown, sing sang sung, sit sat,
sleep slept, speak spoke spoken, spend spent, stand stood, steal stole stolen, swim swam swum, take took taken,
teach taught, tell told, think thought, throw threw thrown, tooth teeth, understand understood, wake woke woken,
wear wore worn, win won, woman women, write wrote written"""

ASKING = frozenset(_ASKING.split())
_BASE = {form: base for base, *forms in map(str.split, _IRREGULAR.split(",")) for form in forms}


@functools.cache
def _snowball() -> Callable[[str], str]:
    with warnings.catch_warnings():  # Compiling whoosh warns of its own syntax.
        warnings.simplefilter("ignore")
        from whoosh.lang.snowball.english import EnglishStemmer
    stemmer: Callable[[str], str] = EnglishStemmer().stem
    return stemmer


def stem(word: str) -> str:
    """What the forms of a lower-case word have in common."""
    root = _snowball()(word)
    # The stem is looked up too, so that "thoughts" stays with "thought".
    base = _BASE.get(word) or _BASE.get(root)
    return _snowball()(base) if base else root
