/* Point-to-point and collective MPI, with every byte checked. */
#include "check.h"

#include <sys/mman.h>

enum { LARGEST = 16 * MIB, GUARD = 0x5a };

static char *out, *in;

/* Powers of two, and their odd neighbours at odd addresses, so that each protocol meets its edges. */
static void every_size(void)
{
	int round = 0;
	for (int len = 1; len <= LARGEST; len *= 2)
		for (int odd = -1; odd <= (len < MIB ? 1 : 0); odd++) {
			char *place = in + 2 + odd;
			place[-1] = place[len + odd] = GUARD;
			shift(out + 1 - odd, place, len + odd, round++);
			CHECK(place[-1] == GUARD && place[len + odd] == GUARD);
		}
}

static void blocking_modes(void)
{
	for (int len = 1, partner = rank ^ 1; len <= MIB && partner < ranks; len *= 32) {
		if (rank < partner)
			MPI_Ssend(fill(out, len, len), len, MPI_BYTE, partner, 0, WORLD);
		MPI_Recv(in, len, MPI_BYTE, partner, 0, WORLD, MPI_STATUS_IGNORE);
		CHECK(holds(in, len, len + (rank < partner)));
		if (rank > partner)
			MPI_Send(fill(out, len, len + 1), len, MPI_BYTE, partner, 0, WORLD);
	}
}

/* More messages than any queue holds, under one tag, so that order and flow control both show. */
static void non_blocking(int expected)
{
	enum { COUNT = 1500, STRIDE = 8192 };
	static MPI_Request requests[2 * COUNT];
	int len[COUNT];
	for (int i = 0; i < COUNT; i++)
		len[i] = i % 16 ? i % 100 : i * 37 % STRIDE;
	for (int step = 0; step < 2; step++) {
		for (int i = 0; i < COUNT; i++)
			if (step == expected)
				MPI_Isend(fill(out + i * STRIDE, len[i], i + rank + expected), len[i],
					  MPI_BYTE, right, 0, WORLD, &requests[i]);
			else
				MPI_Irecv(in + i * STRIDE, len[i], MPI_BYTE, left, 0, WORLD,
					  &requests[COUNT + i]);
		MPI_Barrier(WORLD);
	}
	for (int done = 0; !done;)
		MPI_Testall(2 * COUNT, requests, &done, MPI_STATUSES_IGNORE);
	for (int i = 0; i < COUNT; i++)
		CHECK(holds(in + i * STRIDE, len[i], i + left + expected));
}

static void any_source(void)
{
	if (rank > 0)
		MPI_Send(fill(out, rank * 5000, rank), rank * 5000, MPI_BYTE, 0, 7, WORLD);
	for (int others = 1; others < ranks && rank == 0; others++) {
		MPI_Status status;
		int len;
		MPI_Probe(MPI_ANY_SOURCE, 7, WORLD, &status);
		MPI_Get_count(&status, MPI_BYTE, &len);
		MPI_Recv(in, len, MPI_BYTE, status.MPI_SOURCE, 7, WORLD, MPI_STATUS_IGNORE);
		CHECK(len == status.MPI_SOURCE * 5000 && holds(in, len, status.MPI_SOURCE));
	}
}

static void strided_type(void)
{
	enum { ROWS = 20000 };
	int *matrix = (int *)out, *column = (int *)in;
	MPI_Datatype type;
	MPI_Type_vector(ROWS, 1, 3, MPI_INT, &type);
	MPI_Type_commit(&type);
	for (int i = 0; i < 3 * ROWS; i++)
		matrix[i] = i + rank;
	MPI_Sendrecv(matrix, 1, type, right, 0, column, ROWS, MPI_INT, left, 0, WORLD,
		     MPI_STATUS_IGNORE);
	for (int i = 0; i < ROWS; i++)
		CHECK(column[i] == 3 * i + left);
	MPI_Type_free(&type);
}

static void moving_collectives(int len)
{
	int root = len % ranks;
	MPI_Bcast(fill(in, len, rank), len, MPI_BYTE, root, WORLD);
	CHECK(holds(in, len, root));

	MPI_Gather(fill(out, len, 100 + rank), len, MPI_BYTE, in, len, MPI_BYTE, root, WORLD);
	for (int from = 0; from < ranks && rank == root; from++)
		CHECK(holds(in + from * len, len, 100 + from));
	MPI_Scatter(in, len, MPI_BYTE, fill(out, len, 0), len, MPI_BYTE, root, WORLD);
	CHECK(holds(out, len, 100 + rank));

	MPI_Allgather(fill(out, len, 200 + rank), len, MPI_BYTE, in, len, MPI_BYTE, WORLD);
	for (int from = 0; from < ranks; from++)
		CHECK(holds(in + from * len, len, 200 + from));

	for (int to = 0; to < ranks; to++)
		fill(out + to * len, len, rank * ranks + to);
	MPI_Alltoall(out, len, MPI_BYTE, in, len, MPI_BYTE, WORLD);
	for (int from = 0; from < ranks; from++)
		CHECK(holds(in + from * len, len, from * ranks + rank));
}

static void reductions(int count)
{
	long *mine = (long *)out, *result = (long *)in, sum = (long)ranks * (ranks - 1) / 2;
	MPI_Request request;
	for (long i = 0; i < count * ranks; i++)
		mine[i] = i + rank;

	MPI_Allreduce(mine, result, count, MPI_LONG, MPI_SUM, WORLD);
	for (long i = 0; i < count; i++)
		CHECK(result[i] == i * ranks + sum);
	MPI_Reduce(mine, result, count, MPI_LONG, MPI_MAX, ranks - 1, WORLD);
	for (long i = 0; i < count && rank == ranks - 1; i++)
		CHECK(result[i] == i + rank);
	MPI_Scan(mine, result, count, MPI_LONG, MPI_SUM, WORLD);
	for (long i = 0; i < count; i++)
		CHECK(result[i] == i * (rank + 1) + rank * (rank + 1) / 2);
	MPI_Reduce_scatter_block(mine, result, count, MPI_LONG, MPI_SUM, WORLD);
	for (long i = 0; i < count; i++)
		CHECK(result[i] == (i + rank * count) * ranks + sum);
	MPI_Iallreduce(mine, result, count, MPI_LONG, MPI_MIN, WORLD, &request);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	for (long i = 0; i < count; i++)
		CHECK(result[i] == i);
}

static void split_communicator(void)
{
	MPI_Comm half;
	int lowest;
	MPI_Comm_split(WORLD, rank % 2, -rank, &half);
	MPI_Allreduce(&rank, &lowest, 1, MPI_INT, MPI_MIN, half);
	CHECK(lowest == rank % 2);
	MPI_Comm_free(&half);
}

static char *map(char *where, size_t len)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (where ? MAP_FIXED : 0);
	char *pages = mmap(where, len, PROT_READ | PROT_WRITE, flags, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

/* MPI keeps buffers registered after use. A stale registration would deliver into the old pages. */
static void changing_memory(void)
{
	enum { LEN = MIB / 2 };
	for (int round = 0; round < 15; round += 5) {
		char *heap = malloc(LEN), *pages = map(NULL, LEN), stack[LEN];
		shift(heap, pages, LEN, round);
		free(heap);
		heap = malloc(LEN);
		CHECK(!munmap(pages, LEN));
		shift(map(pages, LEN), heap, LEN, round + 1);

		heap = realloc(heap, 2 * LEN);
		CHECK(holds(heap, LEN, (round + 1) * ranks + left));
		CHECK(!madvise(pages, LEN, MADV_DONTNEED) && !pages[0] && !pages[LEN - 1]);
		shift(heap + LEN, pages, LEN, round + 2);

		CHECK(!munmap(pages + LEN / 2, LEN / 2) && !*map(pages + LEN / 2, LEN / 2));
		shift(stack, pages, LEN, round + 3);
		shift(pages, stack, LEN, round + 4);
		free(heap);
		CHECK(!munmap(pages, LEN));
	}
}

int main(void)
{
	join(MPI_THREAD_SINGLE);
	out = malloc(LARGEST + 8);
	in = malloc(LARGEST + 8);
	every_size();
	blocking_modes();
	non_blocking(1);
	non_blocking(0);
	any_source();
	strided_type();
	for (int len = 5; len < MIB / 2; len = len * 250 + 1) {
		moving_collectives(len);
		reductions(len / 8 + 1);
	}
	split_communicator();
	changing_memory();
	return leave();
}
