/*
 * Heat spreads from the top edge of a square plate. Each rank owns a band of rows, swaps its edge
 * rows with its neighbours, and agrees with all others when the plate has settled.
 *
 * Nothing here is particular to verbring. docs/mpi.md says how to run it.
 */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 128 };
static const double HOT = 100, SETTLED = 0.05;

typedef double Row[SIDE + 2];

/* Rows 0 and rows + 1 of a band are copies of the neighbours' edges. */
static void swap_edges(Row *band, int rows, int above, int below)
{
	MPI_Sendrecv(band[1], SIDE + 2, MPI_DOUBLE, above, 0, band[rows + 1], SIDE + 2, MPI_DOUBLE,
		     below, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	MPI_Sendrecv(band[rows], SIDE + 2, MPI_DOUBLE, below, 0, band[0], SIDE + 2, MPI_DOUBLE,
		     above, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* Makes each point the mean of its neighbours, and returns the largest change. */
static double relax(Row *old, Row *new, int rows)
{
	double change = 0;
	for (int y = 1; y <= rows; y++)
		for (int x = 1; x <= SIDE; x++) {
			new[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4;
			change = fmax(change, fabs(new[y][x] - old[y][x]));
		}
	return change;
}

int main(int argc, char **argv)
{
	int rank, ranks, steps = 0;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int rows = SIDE * (rank + 1) / ranks - SIDE * rank / ranks;
	int above = rank > 0 ? rank - 1 : MPI_PROC_NULL;
	int below = rank < ranks - 1 ? rank + 1 : MPI_PROC_NULL;
	Row *bands[2] = { calloc(rows + 2, sizeof(Row)), calloc(rows + 2, sizeof(Row)) };
	if (ranks > SIDE || !bands[0] || !bands[1]) {
		fprintf(stderr, "heat: needs memory, and at most %d ranks\n", SIDE);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
	for (int x = 1; x <= SIDE && rank == 0; x++)
		bands[0][0][x] = bands[1][0][x] = HOT;

	for (double change = HOT; change > SETTLED; steps++) {
		swap_edges(bands[steps % 2], rows, above, below);
		change = relax(bands[steps % 2], bands[1 - steps % 2], rows);
		MPI_Allreduce(MPI_IN_PLACE, &change, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	}

	double own = 0, sum;
	for (int y = 1; y <= rows; y++)
		for (int x = 1; x <= SIDE; x++)
			own += bands[steps % 2][y][x];
	MPI_Reduce(&own, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
	if (rank == 0)
		printf("settled after %d steps at a mean of %.6f degrees\n", steps, sum / SIDE / SIDE);
	return MPI_Finalize();
}
