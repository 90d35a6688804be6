/* Several threads of each rank communicate at once, each with buffers that come and go. */
#include "check.h"

#include <pthread.h>

enum { THREADS = 3, ROUNDS = 40 };

static void *exchange(void *number)
{
	for (int round = 0; round < ROUNDS; round++) {
		int len = 1 << round % 20;
		char *out = malloc(len), *in = malloc(len);
		shift(out, in, len, (intptr_t)number * ROUNDS + round);
		free(out);
		free(in);
	}
	return NULL;
}

int main(void)
{
	pthread_t threads[THREADS];
	join(MPI_THREAD_MULTIPLE);
	for (intptr_t i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, exchange, (void *)i));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
	return leave();
}
