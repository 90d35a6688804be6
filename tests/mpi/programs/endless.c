/* Traffic without end. With an argument, the last rank calls MPI_Abort once a file of that name exists. */
#include "check.h"

int main(int argc, char **argv)
{
	static char out[MIB], in[MIB];
	join(MPI_THREAD_SINGLE);
	shift(out, in, MIB, 0);
	announce_processes();
	for (int round = 0;; round = (round + 1) % 21) {
		shift(out, in, 1 << round, round);
		if (argc > 1 && rank == ranks - 1 && !access(argv[1], F_OK))
			MPI_Abort(WORLD, 42);
	}
}
