/* Sends itself a datagram through the ports of the map that the argument names. Under the runner
   a legacy pointer is the pointer itself. It takes only types from the header. */
#define _GNU_SOURCE
#include <assert.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static int later_map;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static atomic_int events, interruptions;

static void *below_4_gib(size_t length)
{
	void *start = mmap(NULL, length, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);

	assert(start != MAP_FAILED);
	return start;
}

static void out(uint16_t port, void *block)
{
	asm volatile("outl %0, %1" : : "a"((uint32_t)(uintptr_t)block), "d"(port) : "memory");
}

/* The ports, the result's type, the block's arguments and their values. */
#define CALL(early, late, type, fields, ...) ({ \
	struct __attribute__((packed)) { fields; type result; } *block = below_4_gib(sizeof(*block)); \
	*block = (__typeof__(*block)){ __VA_ARGS__, 0 }; \
	out(later_map ? late : early, block); \
	block->result; \
})

static void *wait_for_events(void *unused)
{
	for (void *found, *its_context;;) {
		if (CALL(0x549, 0x647, int, void *a; void *b; void *c, channel, &found, &its_context)) {
			interruptions++;
			continue;
		}
		assert(found == cq && its_context == &events);
		events++;
	}
	return unused;
}

static void ignore(int number)
{
	(void)number;
}

int main(int argc, char **argv)
{
	static char buffer[64], message[] = "a datagram";
	struct ibv_port_attr port;
	pthread_t waiter;

	later_map = argv[argc - 1][0] == '6';
	char *pool = below_4_gib(4 << 20);
	if (later_map)
		CALL(0, 0x610, char, void *a, pool);
	/* The one port within the maps that has no verb. */
	out(0x668, NULL);

	void **list = CALL(0x529, 0x628, void *, void *a, NULL);
	assert(later_map == ((size_t)((char *)list - pool) < 4 << 20));
	void *context = CALL(0x52d, 0x62c, void *, void *a, list[0]);
	assert(!CALL(0x532, 0x631, int, void *a; uint8_t b; void *c, context, 1, &port));
	void *pd = CALL(0x536, 0x634, void *, void *a, context);
	struct ibv_mr *mr = CALL(0x53c, 0x63a, void *, void *a; void *b; int c; int d, pd, buffer,
				 sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);
	channel = CALL(0x543, 0x641, void *, void *a, context);
	cq = CALL(0x545, 0x643, void *, void *a; int b; void *c; void *d; int e, context, 4, &events,
		  channel, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 16 }, .qp_type = IBV_QPT_UD,
	};
	struct ibv_qp *qp = CALL(0x554, 0x652, void *, void *a; void *b, pd, &init);
	int masks[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
	for (int step = 0; step < 3; step++) {
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT + step, .port_num = 1, .qkey = 7 };
		assert(!CALL(0x559, 0x657, int, void *a; void *b; int c, qp, &attr,
			     IBV_QP_STATE | masks[step]));
	}

	assert(!CALL(0x54c, 0x64a, int, void *a; int b, cq, 0));
	assert(!sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	assert(!pthread_create(&waiter, NULL, wait_for_events, NULL));
	for (; !interruptions; usleep(1000))
		pthread_kill(waiter, SIGUSR1);

	struct ibv_ah_attr here = { .dlid = port.lid, .port_num = 1 };
	struct ibv_sge in = { (uintptr_t)buffer, sizeof(buffer), mr->lkey };
	struct ibv_sge data = { (uintptr_t)message, sizeof(message), 0 };
	struct ibv_recv_wr receive = { .wr_id = 5, .sg_list = &in, .num_sge = 1 };
	struct ibv_send_wr send = {
		.sg_list = &data, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE,
		.wr.ud = { CALL(0x563, 0x661, void *, void *a; void *b, pd, &here), qp->qp_num, 7 },
	};
	assert(!CALL(0x562, 0x660, int, void *a; void *b; void *c, qp, &receive, NULL));
	assert(!CALL(0x561, 0x65f, int, void *a; void *b; void *c, qp, &send, NULL));
	while (!events)
		usleep(1000);
	struct ibv_wc wc;
	assert(CALL(0x54b, 0x649, int, void *a; int b; void *c, cq, 1, &wc) == 1);
	assert(wc.wr_id == 5 && wc.status == IBV_WC_SUCCESS);
	puts(buffer + sizeof(struct ibv_grh));

	/* Gives the other thread time to be waiting again. */
	usleep(20000);
}
