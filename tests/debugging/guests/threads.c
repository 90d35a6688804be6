/* Three threads: the first joins, one sleeps, and a worker calls the library. With an argument, the
 * worker crashes there. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

int scale(int value, int *result);

static pthread_barrier_t started;
static int result;
static __thread int own;

static void *doze(void *unused)
{
	volatile double hours = 7.5;
	pthread_barrier_wait(&started);
	while (hours > 0)
		pause();
	return unused;
}

static void *work(void *place)
{
	int input = 14;
	own = 77;
	pthread_setname_np(pthread_self(), "worker");
	pthread_barrier_wait(&started);
	scale(input, place); /* call scale */
	return NULL; /* return from work */
}

int main(int argc, char **)
{
	pthread_t sleeper, worker;
	pthread_barrier_init(&started, NULL, 3);
	pthread_create(&sleeper, NULL, doze, NULL);
	pthread_create(&worker, NULL, work, argc > 1 ? (int *)0x48 : &result);
	pthread_barrier_wait(&started);
	pthread_join(worker, NULL);
	printf("result %d\n", result);
	return 7;
}
