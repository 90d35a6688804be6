/* A window in memory that the ranks of a node share, read and written with plain loads and stores. */
#include "check.h"

enum { LEN = MIB / 4 };

int main(void)
{
	MPI_Comm node;
	MPI_Win window;
	MPI_Aint len;
	int place, members, unit;
	char *own, *next;
	join(MPI_THREAD_SINGLE);
	MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	MPI_Comm_rank(node, &place);
	MPI_Comm_size(node, &members);
#ifdef OPEN_MPI
	/* MPICH reaches a neighbour through verbs only by taking it for another node. */
	CHECK(members == ranks);
#endif

	MPI_Win_allocate_shared(LEN, 1, MPI_INFO_NULL, node, &own, &window);
	MPI_Win_shared_query(window, (place + 1) % members, &len, &unit, &next);
	CHECK(len == LEN);
	MPI_Win_fence(0, window);
	fill(next, LEN, place);
	MPI_Win_fence(0, window);
	CHECK(holds(own, LEN, (place + members - 1) % members));
	MPI_Win_free(&window);
	MPI_Comm_free(&node);
	return leave();
}
