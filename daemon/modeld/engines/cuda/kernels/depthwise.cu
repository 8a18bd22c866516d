// A convolution in which each output channel reads one input channel. With FIRST_SIZE, its input is itself such a
// convolution, of that size and stride 1, which is computed on the way and stored too.
//
// A block takes GROUP output channels of one tile through shared memory. A thread makes two channels of RUN pixels in a row.

constexpr unsigned MULTIPLIER = COLUMNS / CHANNELS, PAIRS = GROUP / 2, IN_GROUP = GROUP / MULTIPLIER;
constexpr unsigned THREADS = PAIRS * TILE_HEIGHT * TILE_WIDTH / RUN;
constexpr unsigned GROUPS = COLUMNS / GROUP, TILES_ACROSS = OUT_WIDTH / TILE_WIDTH;
constexpr unsigned TAPS = KERNEL_HEIGHT * KERNEL_WIDTH, FIRST_TAPS = FIRST_SIZE * FIRST_SIZE, MARGIN = FIRST_SIZE / 2;

// The patch is what the tile's windows cover. What is loaded is that, or with a margin what the first convolution's do.
constexpr unsigned PATCH_HEIGHT = (TILE_HEIGHT - 1) * STRIDE_DOWN + KERNEL_HEIGHT, LOADED_HEIGHT = PATCH_HEIGHT + 2 * MARGIN;
constexpr unsigned PATCH_WIDTH = (TILE_WIDTH - 1) * STRIDE_ACROSS + KERNEL_WIDTH, LOADED_WIDTH = PATCH_WIDTH + 2 * MARGIN;
constexpr unsigned VECTORS = LOADED_HEIGHT * LOADED_WIDTH * IN_GROUP / 8;

DEVICE float2 plus_product(float2 sum, float2 a, float2 b) { return {sum.x + a.x * b.x, sum.y + a.y * b.y}; }

// Weights lie as [tap][channel], and each convolution's bias follows its taps.
template <class... P>
DEVICE void run(unsigned block, unsigned thread, void*, half* output, half* first_output, const half* input,
                const unsigned* weights, P... pointers) {
  const Operands operands{pointers...};
  const auto loaded = reinterpret_cast<half(*)[LOADED_WIDTH][IN_GROUP]>(shared);
  const auto patch = reinterpret_cast<half(*)[PATCH_WIDTH][IN_GROUP]>(loaded + (FIRST_SIZE ? LOADED_HEIGHT : 0));
  const unsigned group = block % GROUPS, tile = block / GROUPS, pair = thread % PAIRS, column = group * GROUP + 2 * pair;
  const unsigned tile_top = tile / TILES_ACROSS * TILE_HEIGHT, tile_left = tile % TILES_ACROSS * TILE_WIDTH;
  const unsigned top = tile_top * STRIDE_DOWN - PAD_TOP, left = tile_left * STRIDE_ACROSS - PAD_LEFT;
  const unsigned down = thread / PAIRS * RUN / TILE_WIDTH, across = thread / PAIRS * RUN % TILE_WIDTH;
  const unsigned row = (tile_top + down) * OUT_WIDTH + tile_left + across;

  unsigned taps[TAPS + 1], first_taps[FIRST_TAPS + 1];
  Terms terms[RUN][2];
  weights += column / 2;
  COUNT(tap, TAPS + 1) taps[tap] = load4(weights + tap * COLUMNS / 2);
  if (FIRST_SIZE) COUNT(tap, FIRST_TAPS + 1) first_taps[tap] = load4(weights + (TAPS + 1 + tap) * COLUMNS / 2);
  COUNT(i, RUN) COUNT(j, 2) fetch_constants(terms[i][j], operands, row + i, column + j);
  wait_for_previous();

  uint4 vectors[ceil_div(VECTORS, THREADS)];
  COUNT(i, ceil_div(VECTORS, THREADS)) {
    const unsigned item = i * THREADS + thread, pixel = item / (IN_GROUP / 8), channel = item % (IN_GROUP / 8) * 8;
    const unsigned y = top - MARGIN + pixel / LOADED_WIDTH, x = left - MARGIN + pixel % LOADED_WIDTH;
    const bool inside = item < VECTORS && y < HEIGHT && x < WIDTH;
    vectors[i] = inside ? load16(input + input_at(y * WIDTH + x, group * IN_GROUP + channel)) : uint4{};
  }
  COUNT(i, RUN) COUNT(j, 2) fetch_results(terms[i][j], operands, row + i, column + j);
  COUNT(i, ceil_div(VECTORS, THREADS)) {
    if (i * THREADS + thread < VECTORS) reinterpret_cast<uint4*>(loaded)[i * THREADS + thread] = vectors[i];
  }
  __syncthreads();

  const auto two = [](half& first) -> unsigned& { return reinterpret_cast<unsigned&>(first); };
  if constexpr (FIRST_SIZE != 0) {
    COUNT(i, ceil_div(PATCH_HEIGHT * PATCH_WIDTH * PAIRS, THREADS)) {
      const unsigned pixel = least((i * THREADS + thread) / PAIRS, PATCH_HEIGHT * PATCH_WIDTH - 1);
      const unsigned y = pixel / PATCH_WIDTH, x = pixel % PATCH_WIDTH;
      float2 sum = unpack(first_taps[FIRST_TAPS]);
      COUNT(dy, FIRST_SIZE) COUNT(dx, FIRST_SIZE) {
        sum = plus_product(sum, unpack(first_taps[dy * FIRST_SIZE + dx]), unpack(two(loaded[y + dy][x + dx][2 * pair])));
      }
      two(patch[y][x][2 * pair]) = top + y < HEIGHT && left + x < WIDTH ? pack(sum.x, sum.y) : 0;
    }
    __syncthreads();
    COUNT(i, RUN) two(first_output[(row + i) * COLUMNS + column]) = two(patch[down + PAD_TOP][across + PAD_LEFT + i][2 * pair]);
  }

  float2 sums[RUN];
  COUNT(i, RUN) sums[i] = unpack(taps[TAPS]);
  COUNT(dy, KERNEL_HEIGHT) COUNT(dx, KERNEL_WIDTH) COUNT(i, RUN) {
    half& pixel = patch[down * STRIDE_DOWN + dy][(across + i) * STRIDE_ACROSS + dx][2 * pair / MULTIPLIER];
    const float2 both = MULTIPLIER == 1 ? unpack(two(pixel)) : float2{__half2float(pixel), __half2float(pixel)};
    sums[i] = plus_product(sums[i], unpack(taps[dy * KERNEL_WIDTH + dx]), both);
  }
  COUNT(i, RUN) two(output[(row + i) * COLUMNS + column]) = pack(finish(sums[i].x, terms[i][0]), finish(sums[i].y, terms[i][1]));
}
