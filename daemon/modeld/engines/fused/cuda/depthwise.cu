// A convolution in which each output channel reads one input channel. A thread makes two channels of RUN pixels in a row.

constexpr unsigned PAIRS = COLUMNS / 2, MULTIPLIER = COLUMNS / CHANNELS;
constexpr unsigned SPAN = (RUN - 1) * STRIDE_ACROSS + KERNEL_WIDTH;

template <class... P>
DEVICE void run(unsigned block, unsigned thread, void*, half* output, const half* input, const unsigned* weights,
                P... pointers) {
  const Operands operands{pointers...};
  const unsigned item = least(block * THREADS + thread, ROWS / RUN * PAIRS - 1);  // any beyond repeat the last
  const unsigned pair = item % PAIRS, row = item / PAIRS * RUN, channel = 2 * pair / MULTIPLIER;
  const unsigned top = row / OUT_WIDTH * STRIDE_DOWN - PAD_TOP, left = row % OUT_WIDTH * STRIDE_ACROSS - PAD_LEFT;

  unsigned taps[KERNEL_HEIGHT][KERNEL_WIDTH], pixels[KERNEL_HEIGHT][SPAN];
  Terms terms[RUN][2];
  COUNT(y, KERNEL_HEIGHT) COUNT(x, KERNEL_WIDTH) taps[y][x] = load4(weights + pair + (y * KERNEL_WIDTH + x) * PAIRS);
  COUNT(i, RUN) COUNT(j, 2) fetch_constants(terms[i][j], operands, row + i, 2 * pair + j);
  const half* corner = input + input_at(0, channel & ~1u) + int(top * WIDTH + left) * int(CHANNELS);
  wait_for_previous();
  COUNT(y, KERNEL_HEIGHT) COUNT(x, SPAN) {
    pixels[y][x] = top + y < HEIGHT && left + x < WIDTH ? load4(corner + (y * WIDTH + x) * CHANNELS) : 0;
  }
  COUNT(i, RUN) COUNT(j, 2) fetch_results(terms[i][j], operands, row + i, 2 * pair + j);

  float2 sums[RUN] = {};
  COUNT(y, KERNEL_HEIGHT) COUNT(x, KERNEL_WIDTH) COUNT(i, RUN) {
    const unsigned both = pixels[y][i * STRIDE_ACROSS + x];
    const float2 tap = unpack(taps[y][x]);
    const float2 pixel = unpack(MULTIPLIER == 1 ? both : __byte_perm(both, 0, channel % 2 ? 0x3232 : 0x1010));
    sums[i].x += tap.x * pixel.x, sums[i].y += tap.y * pixel.y;
  }
  COUNT(i, RUN) {
    reinterpret_cast<unsigned*>(output)[(row + i) * PAIRS + pair] =
        pack(finish(sums[i].x, terms[i][0]), finish(sums[i].y, terms[i][1]));
  }
}
