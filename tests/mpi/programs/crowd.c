/* An all-to-all in which every pair of ranks connects. The ranks then wait for a line of input. */
#include "check.h"

enum { BLOCK = 16384 };

int main(void)
{
	join(MPI_THREAD_SINGLE);
	char *out = malloc(ranks * BLOCK), *in = malloc(ranks * BLOCK);
	for (int len = BLOCK; len > 0; len /= 16) {
		for (int to = 0; to < ranks; to++)
			fill(out + to * len, len, rank * ranks + to);
		MPI_Alltoall(out, len, MPI_BYTE, in, len, MPI_BYTE, WORLD);
		for (int from = 0; from < ranks; from++)
			CHECK(holds(in + from * len, len, from * ranks + rank));
	}
	announce_processes();
	CHECK(rank > 0 || getchar() != EOF);
	return leave();
}
