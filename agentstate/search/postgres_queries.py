"""Finding documents in the index in PostgreSQL. Only numbers are written into the SQL."""

from collections.abc import Collection

from agentstate.backends.postgres.schema import Connection
from agentstate.backends.postgres.settings import Settings
from agentstate.search.index import Candidate, Filters, Found, Turn
from agentstate.search.postgres_tables import number
from agentstate.search.query import Phrase, Query
from agentstate.search.ranking import BM25_B, BM25_K1, term_weights


async def find(
    settings: Settings, query: Query, filters: Filters, limit: int, connection: Connection
) -> Found:
    """As in `SearchIndex`. The server scores every match, and sends the best."""
    terms = [number(term) for term in query.terms]
    figures = """SELECT coalesce(sum(documents), 0)::bigint, coalesce(sum(words), 0)::bigint, ARRAY(
        SELECT (SELECT count(*) FROM @search_documents WHERE terms @> ARRAY[term])
        FROM unnest($1::bigint[]) WITH ORDINALITY given(term, n) ORDER BY n) FROM @search_totals"""
    ((documents, words, holding),) = await connection.fetch(settings.sql(figures), terms)
    found = Found([], documents, words / max(documents, 1), holding)
    tests, values = _tests(filters, 2)
    tests += [f"({' OR '.join(map(_has, ways))})" for ways in query.required]
    counts = ", ".join(
        f"cardinality(array_positions(terms, {term}::bigint)) AS c{at}" for at, term in enumerate(terms)
    )
    norm = f"{BM25_K1 * (1 - BM25_B)}::float8 + length * {BM25_K1 * BM25_B / max(found.average_length, 1)}::float8"
    score = " + ".join(
        f"{weight}::float8 * c{at} / (c{at} + norm)" for at, weight in enumerate(term_weights(found))
    )
    # OFFSET keeps the counts from being worked out again for each mention.
    statement = f"""SELECT * FROM (
            SELECT key, position, turn, length, {norm} AS norm, {counts} FROM @search_documents
            WHERE terms && $1::bigint[] AND {" AND ".join(tests)} OFFSET 0
        ) matches ORDER BY {score} DESC, key, turn DESC LIMIT {min(limit, 2**62)}"""
    rows = await connection.fetch(settings.sql(statement), terms, *values)
    return found._replace(candidates=[Candidate(row[0], row[1], row[2], row[3], row[5:]) for row in rows])


async def locate(
    settings: Settings, turns: Collection[Turn], filters: Filters, connection: Connection
) -> dict[Turn, int]:
    """As in `SearchIndex`."""
    tests, values = _tests(filters, 3)
    statement = f"""SELECT key, turn, position FROM unnest($1::text[], $2::bigint[]) given(k, t),
        LATERAL (SELECT * FROM @search_documents WHERE key = k AND turn = t OFFSET 0) found
        WHERE {" AND ".join(tests)}"""
    keys, numbers = [key for key, _ in turns], [turn for _, turn in turns]
    rows = await connection.fetch(settings.sql(statement), keys, numbers, *values)
    return {(key, turn): position for key, turn, position in rows}


def _tests(filters: Filters, first: int) -> tuple[list[str], list[object]]:
    """Conditions, and the values of their parameters, which are numbered from `first`."""
    given: list[tuple[str, object]] = [("labels && ${}::text[]", list(group)) for group in filters.labels]
    bounds = ("time >= ${}", filters.start), ("time <= ${}", filters.end)
    given += [(test, value) for test, value in bounds if value is not None]
    tests = [test.format(at) for at, (test, _) in enumerate(given, first)]
    return ["true", *tests], [value for _, value in given]


def _has(phrase: Phrase) -> str:
    numbers = ",".join(str(number(term)) for term in phrase)
    test = f"terms @> '{{{numbers}}}'::bigint[]"
    if len(phrase) > 1:
        test += f" AND strpos(',' || array_to_string(terms[1:length], ',') || ',', ',{numbers},') > 0"
    return test
