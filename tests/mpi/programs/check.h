/* What the test programs share: ranks, checks, and data that names its sender and its place. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define MIB (1 << 20)

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "rank %d, %s:%d: %s\n", rank, __func__, __LINE__, #condition); \
			MPI_Abort(WORLD, 1); \
		} \
	} while (0)

static int rank, ranks, left, right;

static inline void join(int threads)
{
	int provided;
	MPI_Init_thread(NULL, NULL, threads, &provided);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	left = (rank + ranks - 1) % ranks;
	right = (rank + 1) % ranks;
	CHECK(provided >= threads);
}

/* Prints one line with the process ids of all ranks. */
static inline void announce_processes(void)
{
	int own = getpid(), all[ranks];
	MPI_Gather(&own, 1, MPI_INT, all, 1, MPI_INT, 0, WORLD);
	for (int i = 0; i < ranks && rank == 0; i++)
		printf("%s %d%s", i ? "" : "processes", all[i], i + 1 < ranks ? "" : "\n");
	fflush(stdout);
}

static inline int leave(void)
{
	MPI_Barrier(WORLD);
	MPI_Finalize();
	printf("rank %d passed\n", rank);
	return 0;
}

static inline uint64_t word_at(size_t offset, uint64_t seed)
{
	return (offset + 1 + (seed << 32)) * 0x9e3779b97f4a7c15 + seed;
}

static inline char *fill(char *bytes, size_t len, uint64_t seed)
{
	size_t at = 0;
	for (; at + 8 <= len; at += 8)
		memcpy(bytes + at, &(uint64_t){ word_at(at, seed) }, 8);
	memcpy(bytes + at, &(uint64_t){ word_at(at, seed) }, len - at);
	return bytes;
}

static inline int holds(const char *bytes, size_t len, uint64_t seed)
{
	size_t at = 0;
	for (; at + 8 <= len; at += 8)
		if (memcmp(bytes + at, &(uint64_t){ word_at(at, seed) }, 8))
			return 0;
	return !memcmp(bytes + at, &(uint64_t){ word_at(at, seed) }, len - at);
}

/* Sends to the right, receives from the left, and checks what came. */
static inline void shift(char *out, char *in, int len, int round)
{
	MPI_Status status;
	int count;
	MPI_Sendrecv(fill(out, len, round * ranks + rank), len, MPI_BYTE, right, round, in, len,
		     MPI_BYTE, left, round, WORLD, &status);
	MPI_Get_count(&status, MPI_BYTE, &count);
	CHECK(count == len && holds(in, len, round * ranks + left));
}
