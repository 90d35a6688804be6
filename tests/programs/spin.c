/* Threads count under a spin lock, which is often held for so long that its waiters must sleep. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 20000 };

static pthread_spinlock_t lock;
static volatile long count;

static void *add(void *unused)
{
	for (int round = 0; round < ROUNDS; round++) {
		if (round % 2 || pthread_spin_trylock(&lock))
			pthread_spin_lock(&lock);
		long old = count;
		if (round % 1000 == 0)
			usleep(500);
		count = old + 1;
		pthread_spin_unlock(&lock);
	}
	return unused;
}

int main(void)
{
	pthread_t threads[THREADS];
	Dl_info home;
	assert(dladdr(dlsym(RTLD_DEFAULT, "pthread_spin_lock"), &home));
	assert(strstr(home.dli_fname, "libverbring-spin.so"));

	pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE);
	assert(pthread_spin_trylock(&lock) == 0 && pthread_spin_trylock(&lock) == EBUSY);
	pthread_spin_unlock(&lock);
	for (int i = 0; i < THREADS; i++)
		assert(!pthread_create(&threads[i], NULL, add, NULL));
	for (int i = 0; i < THREADS; i++)
		assert(!pthread_join(threads[i], NULL));
	assert(count == THREADS * ROUNDS);
	puts("passed");
}
