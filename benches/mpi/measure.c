/*
 * Prints one line of figures. On two ranks: millions of 8-byte messages a second, microseconds one
 * way, and GB/s at 8 KiB, 64 KiB and 1 MiB. On more: microseconds per allreduce. Every message is
 * checked.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BURST = 64, KIB = 1024 / sizeof(long), LARGE_BURST = 4 };

static const double SAMPLE_SECONDS = 0.06;

static int rank, ranks;
static long sequence, words[BURST * 64 * KIB];

static void expect(long found, long wanted)
{
	if (found != wanted) {
		fprintf(stderr, "rank %d received %ld, not %ld\n", rank, found, wanted);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

/* Rank 0 sends a burst of messages, and rank 1 checks both ends of each and acknowledges them. */
static void stream(int burst, int len)
{
	MPI_Request requests[BURST];
	for (int i = 0; i < burst; i++) {
		long *message = words + i * len;
		if (rank == 0) {
			message[0] = message[len - 1] = sequence++;
			MPI_Isend(message, len, MPI_LONG, 1, 0, MPI_COMM_WORLD, &requests[i]);
		} else {
			MPI_Irecv(message, len, MPI_LONG, 0, 0, MPI_COMM_WORLD, &requests[i]);
		}
	}
	MPI_Waitall(burst, requests, MPI_STATUSES_IGNORE);
	for (int i = 0; i < burst && rank == 1; i++) {
		expect(words[i * len], sequence);
		expect(words[i * len + len - 1], sequence++);
	}
	if (rank == 0)
		MPI_Recv(NULL, 0, MPI_LONG, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	else
		MPI_Send(NULL, 0, MPI_LONG, 0, 1, MPI_COMM_WORLD);
}

static void small_burst(void)
{
	stream(BURST, 1);
}

static void burst_of_8_kib(void)
{
	stream(BURST, 8 * KIB);
}

static void burst_of_64_kib(void)
{
	stream(BURST, 64 * KIB);
}

static void burst_of_1_mib(void)
{
	stream(LARGE_BURST, 1024 * KIB);
}

static void round_trip(void)
{
	for (int sender = 0; sender < 2; sender++, sequence++) {
		long word = sequence;
		if (rank == sender)
			MPI_Send(&word, 1, MPI_LONG, !rank, 0, MPI_COMM_WORLD);
		else
			MPI_Recv(&word, 1, MPI_LONG, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		expect(word, sequence);
	}
}

static void allreduce(void)
{
	long word = sequence + rank, sum;
	MPI_Allreduce(&word, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	expect(sum, sequence++ * ranks + ranks * (ranks - 1) / 2);
}

/* Returns the seconds per step. A first step connects the ranks. The number of steps is then
 * doubled until a run is long enough to time. */
static double time_of(void (*step)(void))
{
	step();
	for (long count = 8;; count *= 2) {
		double start = MPI_Wtime();
		for (long i = 0; i < count; i++)
			step();
		double seconds = MPI_Wtime() - start;
		MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
		if (seconds >= SAMPLE_SECONDS)
			return seconds / count;
	}
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks == 2) {
		double rate = BURST / time_of(small_burst);
		double latency = time_of(round_trip) / 2;
		double at_8_kib = BURST * (8 << 10) / time_of(burst_of_8_kib);
		double at_64_kib = BURST * (64 << 10) / time_of(burst_of_64_kib);
		double at_1_mib = LARGE_BURST * (1 << 20) / time_of(burst_of_1_mib);
		if (rank == 0)
			printf("%g %g %g %g %g\n", rate / 1e6, latency * 1e6, at_8_kib / 1e9,
			       at_64_kib / 1e9, at_1_mib / 1e9);
	} else {
		double seconds = time_of(allreduce);
		if (rank == 0)
			printf("%g\n", seconds * 1e6);
	}
	return MPI_Finalize();
}
