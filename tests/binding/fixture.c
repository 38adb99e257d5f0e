/* A small library with the three hazards: worker threads, a TLS destructor, and a status type. */

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#ifdef _WIN32 /* its own threads and fiber-local storage, which MinGW's pthreads would hide */
#include <windows.h>
typedef HANDLE pthread_t;
typedef DWORD pthread_key_t;
#define pthread_create(thread, _, work, argument) \
    (*(thread) = CreateThread(NULL, 0, (void *)work, argument, 0, NULL))
#define pthread_join(thread, _) (WaitForSingleObject(thread, INFINITE), CloseHandle(thread))
#define pthread_key_create(key, destructor) (*(key) = FlsAlloc(destructor))
#define pthread_setspecific FlsSetValue
#define usleep(microseconds) Sleep(((microseconds) + 999) / 1000)
#else
#include <pthread.h>
#include <unistd.h>
#endif

int add(int a, int b) { return a + b; }

int fail_with(int code) { errno = code; return -1; }

/* A pool whose workers run this library's code until it is destroyed. */

typedef struct { pthread_t threads[2]; atomic_int stop, started; } Pool;

static void *work(void *argument) {
    Pool *pool = argument;
    pool->started++;
    while (!pool->stop) usleep(100);
    return NULL;
}

Pool *pool_new(void) {
    Pool *pool = calloc(1, sizeof *pool);
    for (int i = 0; i < 2; i++) pthread_create(&pool->threads[i], NULL, work, pool);
    while (pool->started < 2) usleep(100);
    return pool;
}

void pool_free(Pool *pool) {
    pool->stop = 1;
    for (int i = 0; i < 2; i++) pthread_join(pool->threads[i], NULL);
    free(pool);
}

/* Each thread that calls `visit` runs `leave`, slowly, when it ends. */

static pthread_key_t key;
static atomic_int left;

static void leave(void *unused) { usleep(5000); left++; }

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&key, leave); }

#ifdef _WIN32 /* which also runs the main thread's callbacks, when the process ends */
__attribute__((destructor)) static void forget_this_thread(void) { FlsSetValue(key, NULL); }
#endif

void visit(void) { pthread_setspecific(key, &key); }

int threads_left(void) { return left; }

/* Statuses are never really freed, so that each misuse can be counted. */

typedef struct { int code, freed, writes; } Status;

static atomic_int live, misuses;

Status *status_new(void) { live++; return calloc(1, sizeof(Status)); }

void status_free(Status *status) { misuses += status->freed++; live--; }

int status_code(Status *status) { misuses += status->freed; return status->code; }

/* Stands for any call, or destructor, that reports `code`. */
void report(int code, Status *status) {
    misuses += status->freed || status->writes++;
    status->code = code;
}

int statuses_live(void) { return live; }

int status_misuses(void) { return misuses; }
