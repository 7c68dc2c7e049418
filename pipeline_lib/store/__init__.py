"""Storage: atomic writes, the cache, hashes, shards, text tables, S3 and format versions."""
