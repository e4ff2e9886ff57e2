// Classifier-free guidance: positive + scale * (positive - negative), in f32.
//
// With a positive `max_ratio`, the result is shrunk until its norm is at most that many times the norm of `positive`.
// Latents are small, so one block does it all and the norms need no second launch.
#include "matrix.cuh"

KERNEL void __launch_bounds__(1024) guide(Matrix out, Matrix positive, Matrix negative, float scale, float max_ratio) {
    __shared__ float scratch[2][32];
    const int per_row = out.cols / 8;
    const auto sweep = [&](auto visit) {
#pragma unroll 2
        for (int index = threadIdx.x; index < out.rows * per_row; index += blockDim.x) {
            const int row = index / per_row, col = index % per_row * 8;
            const Eight plain = load(positive, row, col);
            Eight guided = load(negative, row, col);
            EACH(i) guided[i] = plain[i] + scale * (plain[i] - guided[i]);
            visit(row, col, plain, guided);
        }
    };

    float shrink = 1;
    if (max_ratio > 0) {
        float plain_squares = 0, guided_squares = 0;
        sweep([&](int, int, const Eight& plain, const Eight& guided) {
            EACH(i) plain_squares += plain[i] * plain[i], guided_squares += guided[i] * guided[i];
        });
        plain_squares = reduce_block(plain_squares, Sum{}, scratch[0]);
        guided_squares = reduce_block(guided_squares, Sum{}, scratch[1]);
        shrink = fminf(1, max_ratio * sqrtf(plain_squares / guided_squares));
    }
    sweep([&](int row, int col, const Eight&, Eight guided) {
        EACH(i) guided[i] *= shrink;
        store(out, row, col, guided);
    });
}
