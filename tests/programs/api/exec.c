/* A program that has used the device starts itself again, and finds the device as new. */
#include "rig.h"

int main(int count, char **arguments)
{
	open_device(NULL);
	struct ibv_cq *cq = create_cq();
	struct ibv_qp *qp = looped(describe(IBV_QPT_RC, cq, cq));

	/* Long enough for the worker to sleep, so that the post needs the doorbell. */
	usleep(20000);
	memory.out[0] = count;
	write_to(qp, 1, memory.in, mr->rkey);
	while (((volatile char *)memory.in)[0] != count)
		usleep(1000);
	COMPLETES(cq, 1, SUCCESS);
	if (count < 3)
		OK(execl(arguments[0], arguments[0], "again", count == 2 ? "last" : NULL, NULL));
	puts("passed");
}
