/* A library that calls back: from the caller, from its own threads, and as it frees an object. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

typedef int (*Listener)(int);

typedef struct { Listener listener; pthread_t threads[8]; int count; atomic_int stop; } Emitter;

Emitter *emitter_new(void) { return calloc(1, sizeof(Emitter)); }

void emitter_listen(Emitter *emitter, Listener listener) { emitter->listener = listener; }

int emitter_emit(Emitter *emitter, int event) { return emitter->listener(event); }

static void *work(void *argument) {
    Emitter *emitter = argument;
    while (!emitter->stop) {
        emitter->listener(1);
        usleep(100);
    }
    return NULL;
}

void emitter_start(Emitter *emitter) {
    pthread_create(&emitter->threads[emitter->count++], NULL, work, emitter);
}

/* Joins the threads, then emits -1. Aborts if one of those threads calls it. */
void emitter_free(Emitter *emitter) {
    emitter->stop = 1;
    for (int i = 0; i < emitter->count; i++)
        if (pthread_join(emitter->threads[i], NULL)) abort();
    if (emitter->listener) emitter->listener(-1);
    free(emitter);
}

/* A global listener, which nothing ever clears. */

static Listener _Atomic logger;

void set_logger(Listener listener) { logger = listener; }

int log_event(int event) { return logger(event); }

static pthread_t logging;
static atomic_int logged, stop_at;

static void *keep_logging(void *unused) {
    while (!stop_at || logged < stop_at) {
        logger(1);
        logged++;
        usleep(100);
    }
    return NULL;
}

void start_logging(void) { pthread_create(&logging, NULL, keep_logging, NULL); }

/* Lets the thread log 20 more events, and joins it. */
void stop_logging(void) {
    stop_at = logged + 20;
    pthread_join(logging, NULL);
}
