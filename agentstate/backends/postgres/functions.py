"""The SQL functions behind the common calls.

Functions keep their plans on the server, which prepared statements cannot do behind a pooler.
"""

WRITING = """
CREATE FUNCTION @begin_write(lock_ms integer, durable boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', lock_ms::text, true);
    IF durable = (current_setting('synchronous_commit') = 'off') THEN
        PERFORM set_config('synchronous_commit', CASE WHEN durable THEN 'on' ELSE 'off' END, true);
    END IF;
END $$;

CREATE FUNCTION @append(
    lock_ms integer, durable boolean, the_token bytea, the_id bytea, id_digest bytea, the_key bytea,
    expected bigint, the_version bigint, moment bigint, flag boolean,
    checksums bigint[], types text[], tracks text[], payloads bytea[]
) RETURNS SETOF @sessions LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    s @sessions;
BEGIN
    PERFORM @begin_write(lock_ms, durable);
    SELECT * INTO s FROM @sessions WHERE id = the_id FOR UPDATE;
    IF NOT FOUND OR s.version <> the_version OR s.sequence <> coalesce(expected, s.sequence) THEN
        RETURN;
    END IF;
    IF int8send(s.checksum) <> substr(sha256(s.meta), 1, 8) THEN
        RETURN;
    END IF;
    IF the_key IS NOT NULL THEN
        IF EXISTS (SELECT FROM @idempotency_keys WHERE session = id_digest AND digest = the_key) THEN
            RETURN;
        END IF;
    END IF;
    INSERT INTO @writes VALUES (the_token, s.sequence + 1, s.entry_count + cardinality(payloads))
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF the_key IS NOT NULL THEN
        INSERT INTO @idempotency_keys VALUES (id_digest, the_key);
    END IF;
    INSERT INTO @entries SELECT s.log, s.entry_count + n - 1, c, t, k, p
    FROM unnest(checksums, types, tracks, payloads) WITH ORDINALITY AS given(c, t, k, p, n);
    RETURN QUERY UPDATE @sessions SET sequence = sequence + 1, entry_count = entry_count + cardinality(payloads),
        updated_at = moment, open_run = coalesce(flag, open_run), changed = pg_current_xact_id()
    WHERE id = the_id RETURNING *;
END $$;
"""

READING = """
-- For each of some types or tracks, the last `most` positions in a range that have it.
CREATE FUNCTION @latest(the_log bigint, low bigint, high bigint, wanted text[], most bigint)
RETURNS SETOF bigint LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY wanted LOOP
        IF name = 'message' THEN
            RETURN QUERY SELECT position FROM @entries WHERE log = the_log AND type IS NULL
                AND position >= low AND position < high ORDER BY position DESC LIMIT most;
        ELSIF strpos(name, ':') = 0 THEN
            RETURN QUERY SELECT position FROM @entries WHERE log = the_log AND type = name
                AND position >= low AND position < high ORDER BY position DESC LIMIT most;
        ELSE
            RETURN QUERY SELECT position FROM @entries WHERE log = the_log AND md5(track) = md5(name)
                AND track IS NOT NULL AND position >= low AND position < high ORDER BY position DESC LIMIT most;
        END IF;
    END LOOP;
END $$;

-- A session, and a first page of the selected entries. It covers the positions from `low` up to `next`, of
-- which `missing` is one that has no row. The selection ends at `high`.
CREATE FUNCTION @read(
    the_id bytea, start bigint, stop bigint, last bigint, wanted text[], most_bytes bigint,
    OUT log bigint, OUT sequence bigint, OUT entry_count bigint, OUT updated_at bigint, OUT checksum bigint,
    OUT meta bytea, OUT next bigint, OUT high bigint, OUT missing bigint,
    OUT positions bigint[], OUT checksums bigint[], OUT payloads bytea[]
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
DECLARE
    low bigint := start;
    rows bigint;
    chosen bigint[];
BEGIN
    SELECT s.log, s.sequence, s.entry_count, s.updated_at, s.checksum, s.meta
    INTO log, sequence, entry_count, updated_at, checksum, meta FROM @sessions s WHERE s.id = the_id;
    high := least(stop, entry_count);
    next := high;
    IF log IS NULL OR last = 0 OR low >= high THEN
        RETURN;
    END IF;
    IF wanted IS NULL THEN
        low := greatest(low, high - last);
    ELSIF last IS NOT NULL OR NOT 'message' = ANY (wanted) THEN
        chosen := ARRAY(SELECT DISTINCT p FROM @latest(log, low, high, wanted, last) p ORDER BY p DESC LIMIT last);
        IF cardinality(chosen) = last THEN
            low := chosen[last];
        END IF;
    END IF;
    IF wanted IS NULL OR 'message' = ANY (wanted) THEN
        SELECT array_agg(position) FILTER (WHERE taken), array_agg(page.checksum) FILTER (WHERE taken),
            array_agg(data) FILTER (WHERE taken), count(*), coalesce(max(position), low) + 1
        INTO positions, checksums, payloads, rows, next
        FROM (
            SELECT e.position, e.checksum, e.data,
                wanted IS NULL OR type IS NULL OR type = ANY (wanted) OR track = ANY (wanted) AS taken,
                sum(octet_length(data)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING)
                    - octet_length(data) AS before
            FROM @entries e WHERE e.log = @@read.log AND position >= low AND position < least(high, low + 2000)
        ) page WHERE before < most_bytes;
        IF rows < next - low THEN
            SELECT min(p) INTO missing FROM generate_series(low, next - 1) p
            WHERE NOT EXISTS (SELECT FROM @entries e WHERE e.log = @@read.log AND position = p);
        END IF;
    ELSIF cardinality(chosen) > 0 THEN
        SELECT array_agg(position), array_agg(page.checksum), array_agg(data), count(*), max(position) + 1
        INTO positions, checksums, payloads, rows, next
        FROM (
            SELECT e.position, e.checksum, e.data,
                sum(octet_length(data)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING)
                    - octet_length(data) AS before
            FROM @entries e WHERE e.log = @@read.log AND position = ANY (chosen)
        ) page WHERE before < most_bytes;
        IF rows = cardinality(chosen) THEN
            next := high;
        END IF;
    END IF;
END $$;
"""
