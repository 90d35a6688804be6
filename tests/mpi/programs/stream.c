/* Rank 1 receives messages of 64 KiB, and prints whether MPI used single copy for them. */
#include "check.h"

#include <sys/syscall.h>
#include <sys/uio.h>

enum { LEN = 64 << 10, MESSAGES = 50 };

static int copies;

/* MPI's libraries call this in place of the C library's. */
ssize_t process_vm_readv(pid_t peer, const struct iovec *local, unsigned long locals,
			 const struct iovec *remote, unsigned long remotes, unsigned long flags)
{
	copies++;
	return syscall(SYS_process_vm_readv, peer, local, locals, remote, remotes, flags);
}

int main(void)
{
	static char message[LEN];
	join(MPI_THREAD_SINGLE);
	for (int i = 0; i < MESSAGES; i++) {
		if (rank == 0)
			MPI_Send(fill(message, LEN, i), LEN, MPI_BYTE, 1, 0, WORLD);
		else
			MPI_Recv(message, LEN, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
		CHECK(holds(message, LEN, i));
	}
	if (rank == 1)
		printf("single copy is %s\n", copies >= MESSAGES ? "on" : "off");
	return leave();
}
