/* post COUNT: prints the median nanoseconds of an ibv_post_recv of COUNT receives, amid traffic. */
#include "../../tests/programs/api/rig.h"
#include <time.h>

enum { CALLS = 2001, LONGEST = 16 };

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int ascending(const void *first, const void *second)
{
	return *(const long *)first - *(const long *)second;
}

int main(int argument_count, char **arguments)
{
	static long samples[CALLS];
	struct ibv_recv_wr receives[LONGEST] = { 0 }, *bad_receive;
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad_send;

	CHECK(argument_count == 2);
	int count = atoi(arguments[1]);
	CHECK(count >= 1 && count <= LONGEST);
	for (int index = 1; index < count; index++)
		receives[index - 1].next = receives + index;
	open_device(NULL);
	struct ibv_cq *cq = create_cq();
	struct ibv_qp_init_attr_ex init = describe(IBV_QPT_RC, cq, cq);
	init.cap.max_recv_wr = LONGEST;
	struct ibv_qp *qp = looped(init);

	for (int call = 0; call < CALLS; call++) {
		long start = now();
		OK(ibv_post_recv(qp, receives, &bad_receive));
		samples[call] = now() - start;
		for (int index = 0; index < count; index++) {
			OK(ibv_post_send(qp, &send, &bad_send));
			COMPLETES(cq, 0, SUCCESS);
			COMPLETES(cq, 0, SUCCESS);
		}
	}
	qsort(samples, CALLS, sizeof(*samples), ascending);
	printf("%ld\n", samples[CALLS / 2]);
}
