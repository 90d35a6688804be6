/* One-sided MPI: puts, gets and atomics, in the program's memory and in MPI's. */
#include "check.h"

enum { LEN = MIB / 4, ADDITIONS = 50 };

/* Every ticket is drawn once from the counter at the start of rank 0's window, so their sum is known. */
static void draw_tickets(MPI_Win window)
{
	long one = 1, ticket, mine = 0, all, count = ranks * ADDITIONS;
	for (int i = 0; i < ADDITIONS; i++, mine += ticket) {
		MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
		MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_unlock(0, window);
	}
	MPI_Allreduce(&mine, &all, 1, MPI_LONG, MPI_SUM, WORLD);
	CHECK(all == count * (count - 1) / 2);
}

int main(void)
{
	static char data[LEN];
	static struct { long counter; char bytes[LEN]; } exposed;
	MPI_Win window;
	join(MPI_THREAD_SINGLE);
	MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, WORLD, &window);
	for (int len = 1; len <= LEN; len *= 8) {
		MPI_Win_fence(0, window);
		MPI_Put(fill(data, len, len + rank), len, MPI_BYTE, right, sizeof(long), len, MPI_BYTE,
			window);
		MPI_Win_fence(0, window);
		CHECK(holds(exposed.bytes, len, len + left));
		MPI_Get(data, len, MPI_BYTE, left, sizeof(long), len, MPI_BYTE, window);
		MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
		CHECK(holds(data, len, len + (left + ranks - 1) % ranks));
	}
	draw_tickets(window);
	MPI_Win_free(&window);

	long *counter;
	MPI_Win_allocate(sizeof *counter, 1, MPI_INFO_NULL, WORLD, &counter, &window);
	*counter = 0;
	MPI_Barrier(WORLD);
	draw_tickets(window);
	MPI_Win_free(&window);
	return leave();
}
