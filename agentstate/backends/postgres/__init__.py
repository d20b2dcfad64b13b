"""The PostgreSQL backend. Nothing imports asyncpg until such a store is made."""
