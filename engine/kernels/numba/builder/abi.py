"""The numbers on which compiled kernels and their callers agree."""

CACHE_LINE = 64
TILE_ROWS = 6
GROUP_TRAILER = 5  # Rows of bytes after a group in a panel: its zero points, and scales in float32.
MAX_TILE_BYTES = 256  # Of one row of a tile, on any processor.
QUERY_BLOCK = 8 * TILE_ROWS
NO_MASK, TRUTH_MASK, NUMBER_MASK = range(3)

AREAS = 18  # Of memory that a loop writes: its results, what their sums lose, and scratch.
MAX_TABLE = 1024  # Entries for one call in a call list.
PART_VARIABLES = 6
PART_SIZE = 7
# The cells of a part queue: three counts, each in its own cache line, a flag and the launch.
TAKEN, ENDED, POSTED, SKIPPING, LAUNCH = 8, 16, 24, 25, 26
