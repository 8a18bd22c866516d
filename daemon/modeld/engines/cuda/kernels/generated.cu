// Runs a `kernel` that tinygrad generated, as if on its own grid. With PACKED, a real block holds many of its blocks.

template <class... P> DEVICE void run(unsigned block, unsigned thread, P... pointers) {
  constexpr unsigned BLOCKS = GRID_X * GRID_Y * GRID_Z, EACH = BLOCK_X * BLOCK_Y * BLOCK_Z;
  if (PACKED) {
    const unsigned item = block * THREADS + thread;
    block = item / EACH, thread = item % EACH;
  }
  wait_for_previous();
  if (block >= BLOCKS) return;
  kernel({block % GRID_X, block / GRID_X % GRID_Y, block / (GRID_X * GRID_Y)},
         {thread % BLOCK_X, thread / BLOCK_X % BLOCK_Y, thread / (BLOCK_X * BLOCK_Y)}, pointers...);
}
