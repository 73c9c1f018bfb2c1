/* A mel in and a WAV out, with only the C library. The mel is a float32 .npy of frames x bands, and B is a bundle.
 *
 *   cc -O2 -include B/condition.fp32.linux-x86_64.h -include B/generate.fp32.linux-x86_64.h vocode.c \
 *      B/condition.fp32.linux-x86_64.o B/generate.fp32.linux-x86_64.o -lm -o vocode
 *   ./vocode B mel.npy out.wav [SPEAKER]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define C(name) GENEXPORT_CONDITION_##name
#define G(name) GENEXPORT_GENERATE_##name

static void require(int ok, const char *what) { if (!ok) fprintf(stderr, "error: %s\n", what), exit(1); }
static void *zeros(size_t size) { return memset(aligned_alloc(GENEXPORT_ALIGNMENT, (size | 63) + 1), 0, size); }
static double uniform(void) { return (rand() + 0.5) / (RAND_MAX + 1.0); }
static long within(long x, long least, long most) { return x < least ? least : x > most ? most : x; }
static char *contents(const char *folder, const char *name, long least, long *size) {
    char path[4096], *data;
    snprintf(path, sizeof path, "%s%s%s", folder, *folder ? "/" : "", name);
    FILE *file = fopen(path, "rb");
    require(file && !fseek(file, 0, SEEK_END) && (*size = ftell(file)) >= least && !fseek(file, 0, SEEK_SET), path);
    require(fread(data = zeros(*size + 1), *size, 1, file) && !fclose(file), path);
    return data;
}

int main(int count, char **arguments) {
    require(count == 4 + (C(SPEAKERS) > 0), "usage: vocode BUNDLE MEL.npy OUT.wav [SPEAKER]");
    long size, bands = C(MEL_SIZE), channels = G(CONDITION_SIZE), frame_size = C(HOP) * channels;
    void *upsampler = contents(arguments[1], C(WEIGHTS_FILE), C(WEIGHT_BYTES), &size);
    void *weights = contents(arguments[1], G(WEIGHTS_FILE), G(WEIGHT_BYTES), &size);
    char *npy = contents("", arguments[2], 128, &size), *described = npy + 10, last_axis[32];
    snprintf(last_axis, sizeof last_axis, ", %ld)", bands);
    require(strstr(described, "'<f4'") && strstr(described, last_axis), "the mel is not float32, frames x bands");
    float *mel = (float *)(npy + 128);
    long frames = (size - 128) / 4 / bands, samples = frames * C(HOP);
    long frame_step = strstr(described, "'fortran_order': True") ? 1 : bands, band_step = frame_step == 1 ? frames : 1;

    /* The upsampler takes a window of frames at a time. The middle of each result is kept. */
    float *condition = zeros((samples + C(SAMPLES) + G(STRIDE)) * channels * 4);
    float *upsampled = zeros(C(SAMPLES) * channels * 4), window[C(MEL_SIZE)][C(MOST_FRAMES)], mask[C(MOST_FRAMES)];
    void *workspace = zeros(C(WORKSPACE_BYTES));
    for (long first = 0; first < frames; first += C(KEPT_FRAMES)) {
        for (long i = 0, frame = first - C(CONTEXT_FRAMES) - C(PAD); i < C(MOST_FRAMES); i++, frame++) {
            mask[i] = frame >= -C(PAD) && frame < frames + C(PAD);
            float *nearest = mel + within(frame, 0, frames - 1) * frame_step;
            for (long band = 0; band < bands; band++) window[band][i] = nearest[band * band_step];
        }
        require(!genexport_condition(upsampler, workspace, NULL, NULL, 1, C(MOST_FRAMES), *window, mask,
#if C(SPEAKERS)
                                     &(int64_t){atoi(arguments[4])},
#endif
                                     upsampled), "this processor cannot run the model");
        memcpy(condition + first * frame_size, upsampled + C(CONTEXT_FRAMES) * frame_size, C(KEPT_FRAMES) * frame_size * 4);
    }

    FILE *wav = fopen(arguments[3], "wb");
    uint32_t header[] = {0x46464952, 36 + 2 * samples, 0x45564157, 0x20746d66, 16, 0x10001, /* RIFF, WAVE, mono PCM */
                         G(SAMPLE_RATE), 2 * G(SAMPLE_RATE), 0x100002, 0x61746164, 2 * samples}; /* 16 bits, data */
    require(wav && fwrite(header, sizeof header, 1, wav), arguments[3]);
    float *state = zeros(G(STATE_SIZE) * 4), noise[G(MOST_SAMPLES)][2], audio[G(MOST_SAMPLES)], unused[G(MOST_SAMPLES)];
    int64_t choices[G(MOST_SAMPLES)];
    workspace = zeros(G(WORKSPACE_BYTES));
    for (long done = 0; done < samples; done += G(MOST_SAMPLES)) {
        long wanted = within(samples - done, 0, G(MOST_SAMPLES)), made = (wanted + G(STRIDE) - 1) / G(STRIDE) * G(STRIDE);
        for (long i = 0; i < made; i++) {
            double u = uniform();
            noise[i][0] = uniform();
            noise[i][1] = G(NORMAL_NOISE) ? sqrt(-2 * log(u)) * cos(2 * acos(-1) * uniform()) : log(u / (1 - u));
        }
        genexport_generate(weights, workspace, NULL, NULL, 1, made, condition + done * channels, *noise, state,
                           audio, unused, choices, unused, state);
        for (long i = 0; i < wanted; i++) {
            require(!isnan(audio[i]), "the mel or the speaker is out of range");
            fwrite(&(int16_t){audio[i] * 32767}, 2, 1, wav);
        }
    }
    return fclose(wav);
}
