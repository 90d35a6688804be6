/* What the programs here and in tests/adapters are written with. A failed check ends the program. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EQUAL(found, expected) equal(found, expected, #found, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define MADE(call) ({ __auto_type made_ = (call); EQUAL(made_ ? 0 : errno ?: -1, 0); made_; })
/* The two ways of failing that leave the reason in errno. */
#define MINUS_ONE(call, reason) (errno = 0, EQUAL(call, -1), EQUAL(errno, reason))
#define NOT_MADE(call, reason) (errno = 0, CHECK(!(call)), EQUAL(errno, reason))

enum { DEPTH = 8, QKEY = 0x1111, GRH = sizeof(struct ibv_grh) };
enum {
	RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		 IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_ah_attr here = { .port_num = 1 };
static union {
	struct { char out[2048], in[2048]; };
	uint64_t words[512];
} memory;

static inline void equal(long found, long expected, const char *text, const char *file, int line)
{
	if (found == expected)
		return;
	fprintf(stderr, "%s:%d: %s is %ld, not %ld\n", file, line, text, found, expected);
	_exit(1);
}

/* Opens the device of this name, or the first, and finds the way to its port. */
static inline void open_device(const char *name)
{
	struct ibv_device **list = MADE(ibv_get_device_list(NULL)), **device = list;
	struct ibv_port_attr port;

	while (name && strcmp(ibv_get_device_name(MADE(*device)), name))
		device++;
	context = MADE(ibv_open_device(*device));
	ibv_free_device_list(list);
	pd = MADE(ibv_alloc_pd(context));
	mr = MADE(ibv_reg_mr(pd, &memory, sizeof(memory), RIGHTS));
	OK(ibv_query_port(context, 1, &port));
	here.dlid = port.lid;
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		here.is_global = here.grh.hop_limit = here.grh.sgid_index = 1;
		OK(ibv_query_gid(context, 1, 1, &here.grh.dgid));
	}
}

static inline struct ibv_cq *create_cq(void)
{
	return MADE(ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0));
}

static inline struct ibv_qp_init_attr_ex describe(enum ibv_qp_type type, struct ibv_cq *sends,
						  struct ibv_cq *receives)
{
	return (struct ibv_qp_init_attr_ex){
		.qp_type = type, .send_cq = sends, .recv_cq = receives,
		.cap = { DEPTH, DEPTH, 2, 2, 64 }, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};
}

static inline void move(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state to, int mask)
{
	attr.qp_state = to;
	OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask));
	EQUAL(qp->state, to);
}

static inline void join(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = RIGHTS & ~IBV_ACCESS_MW_BIND,
		.ah_attr = here, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	int init = IBV_QP_ACCESS_FLAGS;
	int rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	int rts = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

	if (qp->qp_type == IBV_QPT_UD)
		init = IBV_QP_QKEY, rtr = rts = 0;
	else if (qp->qp_type != IBV_QPT_XRC_SEND)
		rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	move(qp, attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | init);
	move(qp, attr, IBV_QPS_RTR, rtr);
	if (qp->qp_type != IBV_QPT_XRC_RECV)
		move(qp, attr, IBV_QPS_RTS, IBV_QP_SQ_PSN | rts);
}

/* A queue pair that is its own peer. */
static inline struct ibv_qp *looped(struct ibv_qp_init_attr_ex init)
{
	struct ibv_qp *qp = MADE(ibv_create_qp_ex(context, &init));

	join(qp, qp);
	return qp;
}

static inline void receive(struct ibv_qp *qp, uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)memory.in, sizeof(memory.in), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	OK(ibv_post_recv(qp, &wr, &bad));
}

/* Writes eight bytes, with a completion. */
static inline void write_to(struct ibv_qp *qp, uint64_t id, void *to, uint32_t rkey)
{
	struct ibv_sge sge = { (uintptr_t)memory.out, 8, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)to, rkey },
	};

	OK(ibv_post_send(qp, &wr, &bad));
}

static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	EQUAL(count, 1);
	return wc;
}

#define COMPLETES(cq, id, outcome) ({ \
	struct ibv_wc wc_ = next_completion(cq); \
	EQUAL(wc_.wr_id, id); \
	EQUAL(wc_.status, IBV_WC_##outcome); \
	wc_; \
})
