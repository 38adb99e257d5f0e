/* A native library with a pool that it starts once, and threads that it starts on every call. */
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

static void *idle(void *unused) {
    for (;;) pause();
}

void start_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, idle, NULL);
}

void use_pool(void) {
    static int is_started;
    if (!is_started++) {
        eventfd(0, 0);
        start_thread();
        start_thread();
    }
}
