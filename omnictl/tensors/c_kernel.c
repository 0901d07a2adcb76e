// Copies, digests and checks dense rows of 32-bit words, or narrows them from fp32 to bf16 on the way.
// It mirrors triton_kernel.py. The digest is defined in digest.py.

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

// While so many words of a row are digested, as many of the next are fetched.
#define RUN 256

// A row of tables._matrices.
typedef struct { int64_t base, offset, row_stride, column_stride; } Side;
typedef struct {
    int64_t first_piece, height, width, slot, first_row, first_byte, magnitude, nan_gap, big_gap, inf_gap;
    Side source, target;
} Matrix;

static inline uint64_t key(uint64_t n) {
    uint64_t z = (n + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return (z ^ z >> 31) | 1;
}

// To nearest, ties to even.
static inline uint16_t bfloat16(uint32_t x) {
    return (x & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
}

static inline void store(char *to, const char *from, int64_t size) {
#ifdef __SSE2__
    // Past the cache, which saves reading the lines that are about to be overwritten.
    if (((uintptr_t)to | size) % 16 == 0) {
        for (int64_t at = 0; at < size; at += 16)
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
        return;
    }
#endif
    memcpy(to, from, size);
}

static void move_piece(const Matrix *m, int64_t piece, const char *source, char *target, uint64_t *sums, int narrows) {
    const int64_t vector = narrows ? 2 : 1, size = narrows ? 2 : 4;  // of a target's element
    const int64_t width = m->width * vector, across = (width + COLUMNS - 1) / COLUMNS;
    const int64_t top = piece / across * BAND, left = piece % across * COLUMNS;
    const int64_t count = width - left < COLUMNS ? width - left : COLUMNS, words = count / vector;
    const uint32_t magnitude = m->magnitude, nan_gap = m->nan_gap, big_gap = m->big_gap, inf_gap = m->inf_gap;

    // Vector units multiply 32-bit halves much faster than whole keys.
    uint32_t low_keys[COLUMNS], high_keys[COLUMNS], narrowed[COLUMNS / 2], nan = 0, big = 0, inf = 0;
    uint64_t digest = 0;
    for (int64_t c = 0; c < words && m->slot >= 0; c++) {
        const uint64_t whole = key(2 * ((m->first_byte + left * size) / 4 + c) + 1);
        low_keys[c] = whole, high_keys[c] = whole >> 32;
    }

    for (int64_t r = top; r < top + BAND && r < m->height; r++) {
        const uint32_t *old = (const uint32_t *)source + r * m->source.row_stride * vector + left, *new = old;
        uint32_t high = 0, large = 0;
        if (narrows) {
            for (int64_t c = 0; c < words; c++)
                narrowed[c] = bfloat16(old[2 * c]) | (uint32_t)bfloat16(old[2 * c + 1]) << 16;
            for (int64_t c = 0; c < count; c++) large |= (old[c] & magnitude) + big_gap;
            new = narrowed;
        }
        if (target) store(target + (r * m->target.row_stride * vector + left) * size, (const char *)new, 4 * words);
        if (m->slot < 0) continue;
        const char *next = (const char *)(old + m->source.row_stride * vector);
        uint64_t low = 0;
        for (int64_t start = 0; start < words; start += RUN) {
            const int64_t end = start + RUN < words ? start + RUN : words;
            for (int64_t at = 4 * vector * start; at < 4 * vector * end; at += 64) __builtin_prefetch(next + at, 0, 2);
            for (int64_t c = start; c < end; c++) {
                low += (uint64_t)new[c] * low_keys[c];
                high += new[c] * high_keys[c];
                large |= narrows ? 0 : (new[c] & magnitude) + big_gap;
            }
        }
        digest += (low + ((uint64_t)high << 32)) * key(2 * (m->first_row + r));
        // Every value that raises a flag is at least as large as the smallest that is too big.
        for (int64_t c = 0; c < count && large & ~magnitude; c++) {
            uint32_t bits = old[c] & magnitude;
            nan |= bits + nan_gap;
            big |= (bits + big_gap) & ~(bits + inf_gap);
            inf |= (bits + inf_gap) & ~(bits + nan_gap);
        }
    }
    if (m->slot < 0) return;
    __atomic_fetch_add(sums + 2 * m->slot, digest, __ATOMIC_RELAXED);
    const uint64_t flags = !!(nan & ~magnitude) | !!(big & ~magnitude) << 1 | !!(inf & ~magnitude) << 2;
    __atomic_fetch_or(sums + 2 * m->slot + 1, flags, __ATOMIC_RELAXED);
}

void move(const int32_t *matrix_of, const Matrix *matrices, char *const *sources, char *const *targets, uint64_t *sums,
          int first, int last, int stores, int narrows) {
    for (int piece = first; piece < last; piece++) {
        const Matrix *m = matrices + matrix_of[piece];
        char *target = stores ? targets[m->target.base] + m->target.offset : NULL;
        move_piece(m, piece - m->first_piece, sources[m->source.base] + m->source.offset, target, sums, narrows);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}
