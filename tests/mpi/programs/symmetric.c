/* OpenSHMEM: puts, gets and atomics on the symmetric heap, on .data and on .bss. */
#include <assert.h>
#include <shmem.h>
#include <stdio.h>

enum { WORDS = 1 << 15, ADDITIONS = 20 };

static long in_data[WORDS] = { 1 }, in_bss[WORDS];

static void exchange(long *symmetric)
{
	static long private[WORDS];
	int own = shmem_my_pe(), all = shmem_n_pes();
	int right = (own + 1) % all, left = (own + all - 1) % all;

	for (int i = 0; i < WORDS; i++)
		private[i] = (long)own * WORDS + i;
	shmem_long_put(symmetric, private, WORDS, right);
	shmem_barrier_all();
	shmem_long_get(private, symmetric, WORDS, right);
	for (int i = 0; i < WORDS; i++)
		assert(symmetric[i] == (long)left * WORDS + i && private[i] == (long)own * WORDS + i);

	shmem_barrier_all();
	*symmetric = 0;
	shmem_barrier_all();
	for (int i = 0; i < ADDITIONS; i++)
		shmem_long_atomic_fetch_add(symmetric, own + 1, 0);
	shmem_barrier_all();
	assert(shmem_long_g(symmetric, 0) == ADDITIONS * all * (all + 1) / 2);
	shmem_barrier_all();
}

int main(void)
{
	shmem_init();
	int own = shmem_my_pe();
	long *on_heap = shmem_malloc(WORDS * sizeof(long));
	assert(on_heap);
	exchange(on_heap);
	exchange(in_data);
	exchange(in_bss);
	shmem_free(on_heap);
	shmem_finalize();
	printf("rank %d passed\n", own);
}
