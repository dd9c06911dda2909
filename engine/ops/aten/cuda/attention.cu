// Attention with a running softmax, so that the scores are never stored.
//
// A block takes a tile of queries through the keys, a tile at a time. Its threads form a square:
// each has ROWS queries, and of those every SIDE-th score and every SIDE-th column of the result.
// No masked tile is skipped, since a NaN or an infinity there reaches the result on the CPU.

constexpr int SIDE = 16, QUERIES = SIDE * ROWS, SCORES = 4, KEYS = SIDE * SCORES;
constexpr int WIDTH = SIDE * COLUMNS;
constexpr int CHUNK = 32;  // Of the axis that a product sums over, so much is in shared memory.
constexpr int GAP = 4;     // Keeps the rows of a tile in different banks, and aligned.
// These two floors make a fully masked row give zeros.
constexpr Wide LOWEST = sizeof(Wide) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;
constexpr Wide TINY = sizeof(Wide) == 4 ? 1.1754943508222875e-38 : 2.2250738585072014e-308;

struct Layout {
  int64 repeats[RANK], steps[RANK], row, column;  // Grouped heads and broadcast axes repeat.
};

struct Settings {
  int64 matrices, length, span, depth, width, is_causal;
  int64 parts, part_span;  // Blocks may share the keys of a query.
  int64 batch[RANK];
  Layout query, key, value, mask, out;
};

__device__ inline int64 start_of(const Settings& s, const Layout& layout, int64 matrix) {
  int64 start = 0;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; axis--)
    start += split_off(matrix, s.batch[axis]) / layout.repeats[axis] * layout.steps[axis];
  return start;
}

// Fills a tile from the corner of a matrix, with zeros past its `rows` and `columns`.
template <int ACROSS, int DOWN, int PITCH>
__device__ inline void load(Wide (&tile)[DOWN][PITCH], const Stored* corner, const Layout& layout,
                            int64 rows, int64 columns, Wide scale = 1) {
#pragma unroll
  for (int first = 0; first < DOWN * ACROSS; first += THREADS) {
    const int row = (first + threadIdx.x) / ACROSS, column = (first + threadIdx.x) % ACROSS;
    const bool is_inside = row < rows && column < columns;
    tile[row][column] =
        is_inside ? Wide(corner[row * layout.row + column * layout.column]) * scale : 0;
  }
}

__device__ inline Wide as_bias(bool keep) { return keep ? 0 : -INFINITE; }
template <typename T> __device__ inline Wide as_bias(T bias) { return Wide(bias); }

// With several parts, `sums` gets a row for each query and part: its weighted values, its largest
// score and the total of its weights.
KERNEL attend(const Settings s, const Stored* query, const Stored* key, const Stored* value,
              const Mask* mask, Stored* out, Wide* sums, const double scale) {
  __shared__ union alignas(16) {
    struct { Wide queries[QUERIES][CHUNK + GAP], keys[KEYS][CHUNK + GAP]; } first;
    struct { Wide weights[QUERIES][KEYS + GAP], values[CHUNK][WIDTH]; } second;
  } tiles;
  const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
  const int64 down = (s.length + QUERIES - 1) / QUERIES, across = (s.width + WIDTH - 1) / WIDTH;

  for (int64 job = blockIdx.x; job < s.matrices * s.parts * down * across; job += gridDim.x) {
    int64 matrix = job;
    const int64 left = split_off(matrix, across) * WIDTH, top = split_off(matrix, down) * QUERIES;
    const int64 part = split_off(matrix, s.parts), end = min(s.span, (part + 1) * s.part_span);
    const Stored* queries = query + start_of(s, s.query, matrix) + top * s.query.row;
    const Stored* keys = key + start_of(s, s.key, matrix);
    const Stored* values = value + start_of(s, s.value, matrix) + left * s.value.column;
    const int64 mask_start = start_of(s, s.mask, matrix);

    Wide largest[ROWS], total[ROWS] = {}, result[ROWS][COLUMNS] = {};
    for (int i = 0; i < ROWS; i++) largest[i] = LOWEST;

    for (int64 first = part * s.part_span; first < end; first += KEYS) {
      Wide scores[ROWS][SCORES] = {};
      for (int64 d = 0; d < s.depth; d += CHUNK) {
        load<CHUNK>(tiles.first.queries, queries + d * s.query.column, s.query, s.length - top,
                    s.depth - d, scale);
        load<CHUNK>(tiles.first.keys, keys + first * s.key.row + d * s.key.column, s.key,
                    end - first, s.depth - d);
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < CHUNK; k++)
          for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < SCORES; j++)
              scores[i][j] +=
                  tiles.first.queries[y + i * SIDE][k] * tiles.first.keys[x + j * SIDE][k];
        __syncthreads();
      }

#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const int64 row = top + y + i * SIDE, mask_row = mask_start + row * s.mask.row;
        Wide most = largest[i];
#pragma unroll
        for (int j = 0; j < SCORES; j++) {
          const int64 column = first + x + j * SIDE;
          if (row >= s.length || column >= end) scores[i][j] = -INFINITE;
          else if (s.is_causal) scores[i][j] += as_bias(column <= row);
          else if (mask) scores[i][j] += as_bias(mask[mask_row + column * s.mask.column]);
          most = fmax(most, scores[i][j]);  // It skips a NaN, whose weight then spoils the row.
        }
        for (int gap = SIDE / 2; gap; gap /= 2) most = fmax(most, __shfl_xor_sync(~0u, most, gap));
        const Wide shrink = exp(largest[i] - most);
        largest[i] = most;
        total[i] *= shrink;
        for (int j = 0; j < COLUMNS; j++) result[i][j] *= shrink;
        for (int j = 0; j < SCORES; j++)
          total[i] += tiles.second.weights[y + i * SIDE][x + j * SIDE] = exp(scores[i][j] - most);
      }

      for (int done = 0; done < KEYS && first + done < end; done += CHUNK) {
        load<WIDTH>(tiles.second.values, values + (first + done) * s.value.row, s.value,
                    end - first - done, s.width - left);
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < CHUNK; k++)
          for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < COLUMNS; j++)
              result[i][j] += tiles.second.weights[y + i * SIDE][done + k] *
                              tiles.second.values[k][x + j * SIDE];
        __syncthreads();
      }
    }

    Stored* const target = out + start_of(s, s.out, matrix);
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const int64 row = top + y + i * SIDE;
      for (int gap = SIDE / 2; gap; gap /= 2) total[i] += __shfl_xor_sync(~0u, total[i], gap);
      if (row >= s.length) continue;
      const int64 own = ((matrix * s.length + row) * s.parts + part) * (s.width + 2);
#pragma unroll
      for (int j = 0; j < COLUMNS; j++) {
        const int64 column = left + x + j * SIDE;
        if (column >= s.width) continue;
        if (sums) sums[own + column] = result[i][j];
        else target[row * s.out.row + column] = Stored(result[i][j] / fmax(total[i], TINY));
      }
      if (sums && left + x == 0) {
        sums[own + s.width] = largest[i];
        sums[own + s.width + 1] = total[i];
      }
    }
  }
}

KERNEL join_parts(const Settings s, Stored* out, const Wide* sums) {
  FOR_EACH_ITEM(item, s.matrices * s.length * s.width) {
    int64 matrix = item;
    const int64 column = split_off(matrix, s.width), pitch = s.width + 2;
    const Wide* const own = sums + matrix * s.parts * pitch;
    const int64 row = split_off(matrix, s.length);
    Wide most = LOWEST, total = 0, result = 0;
    for (int64 part = 0; part < s.parts; part++) most = fmax(most, own[part * pitch + s.width]);
    for (int64 part = 0; part < s.parts; part++) {
      const Wide shrink = exp(own[part * pitch + s.width] - most);
      total += shrink * own[part * pitch + s.width + 1];
      result += shrink * own[part * pitch + column];
    }
    out[start_of(s, s.out, matrix) + row * s.out.row + column] = Stored(result / fmax(total, TINY));
  }
}
